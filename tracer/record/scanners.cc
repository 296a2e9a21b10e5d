#include "tracer/record/scanners.h"

#include <ATen/Parallel.h>
#include <unistd.h>

#include <functional>

#include "proto/base/status_macros.h"

namespace nanhound {
namespace {

const pid_t kFirstProcess = getpid();

void InParallel(int64_t count,
                const std::function<void(int64_t, int64_t)>& body) {
  // After fork(), OpenMP would wait for ever for its parent's threads.
  if (getpid() != kFirstProcess) return body(0, count);
  at::parallel_for(0, count, 1, body);
}

}  // namespace

absl::StatusOr<Scanner*> Scanners::For(c10::Device device) {
  std::unique_ptr<Scanner>& scanner = scanners_[SlotOf(device)];
  if (scanner) return scanner.get();
  if (device.is_cpu()) {
    scanner = MakeCpuScanner({cpu_delay_polls_, InParallel});
  } else {
    NANHOUND_ASSIGN_OR_RETURN(scanner, MakeCudaScanner(device.index()));
  }
  return scanner.get();
}

}  // namespace nanhound
