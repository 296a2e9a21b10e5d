#ifndef NANHOUND_PROTO_OP_SAFETY_H_
#define NANHOUND_PROTO_OP_SAFETY_H_

#include <optional>

#include "absl/strings/match.h"
#include "absl/strings/string_view.h"

namespace nanhound {

// Why the op that a trace names ("aten::add") must not be run, if it must not.
inline std::optional<absl::string_view> RefusalToRun(absl::string_view op) {
  for (absl::string_view prefix :
       {"c10d", "_c10d", "_dtensor::", "symm_mem::", "onnx::"}) {
    if (absl::StartsWith(op, prefix)) return "it talks to other processes";
  }
  for (absl::string_view prefix :
       {"image::", "video_reader::", "torchaudio::sox", "torchcodec",
        "debugprims::", "profiler::", "inductor::", "prim::", "aten::save",
        "aten::_print", "aten::_cufft_", "aten::from_file"}) {
    if (absl::StartsWith(op, prefix)) {
      return "it can touch files or the state of the process";
    }
  }
  for (absl::string_view word : {"_file", "file_", "socket", "subprocess"}) {
    if (absl::StrContains(op, word)) {
      return "its name suggests that it touches files, processes or the "
             "network";
    }
  }
  return std::nullopt;
}

}  // namespace nanhound

#endif  // NANHOUND_PROTO_OP_SAFETY_H_
