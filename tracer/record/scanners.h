#ifndef NANHOUND_TRACER_RECORD_SCANNERS_H_
#define NANHOUND_TRACER_RECORD_SCANNERS_H_

#include <array>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/scanner.h"
#include "tracer/base/device.h"

namespace nanhound {

// A Scanner for each device, made at its first use. It must outlive their
// pending work. Not thread-safe.
class Scanners {
 public:
  // See CpuScannerOptions::delay_polls.
  explicit Scanners(int cpu_delay_polls) : cpu_delay_polls_(cpu_delay_polls) {}

  absl::StatusOr<Scanner*> For(c10::Device device);

 private:
  const int cpu_delay_polls_;
  std::array<std::unique_ptr<Scanner>, kDeviceSlots> scanners_;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_RECORD_SCANNERS_H_
