// `compare` runs in a process of its own, on a step that was saved. This turns
// a step log into a slice that loads the step's inputs and has all of its ops.
#ifndef NANHOUND_TRACER_WATCH_STEP_ENCODER_H_
#define NANHOUND_TRACER_WATCH_STEP_ENCODER_H_

#include <cstdint>
#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/string_view.h"
#include "tracer/finding/trace_output.h"
#include "tracer/step_log/step_log.h"

namespace nanhound {

inline constexpr char kHasCompiledGraph[] = "it calls a compiled graph";

// By the check of a compiled graph's result: the kernel that gives that result
// in the program, and how far off it is.
using KernelErrors =
    absl::flat_hash_map<uint32_t, std::pair<std::string, double>>;

// Only the slice of the finding is set. It is an UnsavedStep() if the step
// could not be run from it, or its inputs exceed `most_bytes`. Its blobs may be
// the program's own tensors, so save or copy them before the program goes on.
// It throws nothing.
Draft EncodeStep(const StepLog& log, StepStorages::Host& host,
                 int64_t most_bytes, const KernelErrors& kernel_errors = {});

// Its slice has no ops, and says why.
Draft UnsavedStep(absl::string_view why);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_WATCH_STEP_ENCODER_H_
