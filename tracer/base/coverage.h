// A run with no findings means little unless it says what was not checked.
// Every kind of loss is a Gap, with one row of text in coverage.cc.
#ifndef NANHOUND_TRACER_BASE_COVERAGE_H_
#define NANHOUND_TRACER_BASE_COVERAGE_H_

#include <cstdint>
#include <map>
#include <string>

#include "absl/strings/string_view.h"
#include "proto/trace.pb.h"

namespace nanhound {

enum class Gap {
  // What the tracer cannot see.
  kOpaqueResults,
  kKernelNames,
  kKernelsOutsideOps,
  kGoneBeforeScan,
  kSourceLines,
  // What it gave up for lack of room.
  kNoRoomForCopy,
  kWindowShrank,
  kWindowGivenBack,
  kTooManyFindings,
  kTooManyReruns,
  kTooManyInstabilities,
  // What went wrong inside it.
  kFaultInTracer,
  kTracingStopped,
  kGpuNotScanned,
  kScanNotQueued,
  kDeviceSilent,
  kHistory,
};

// Counts what was checked, and what was not. Guarded by the Tracer's lock.
class Coverage {
 public:
  // A `cause` is put ahead of the gap's remedy. Only a gap's first is kept.
  void Miss(Gap gap, uint64_t count = 1, absl::string_view cause = "");
  // The same, and the first fault of a run is told on stderr.
  void Fault(Gap gap, absl::string_view cause);
  // For a gap that only the front end knows of, and words.
  void Miss(absl::string_view what, absl::string_view remedy, uint64_t count);

  pb::Coverage ToProto() const;

  uint64_t written_bytes = 0;
  uint64_t scanned_bytes = 0;
  uint64_t copied_bytes = 0;
  uint64_t peak_window_bytes = 0;

 private:
  pb::Coverage::Gap& Count(absl::string_view what, uint64_t count);

  std::map<std::string, pb::Coverage::Gap, std::less<>> gaps_;
  bool warned_ = false;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_BASE_COVERAGE_H_
