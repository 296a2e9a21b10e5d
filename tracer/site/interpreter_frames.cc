#include "tracer/site/interpreter_frames.h"

#include <utility>

#include "absl/strings/match.h"
#include "tracer/base/cpython.h"

namespace nanhound {
namespace {

// From offsetof() with each version's headers, with and without the GIL.
constexpr std::pair<const char*, InterpreterFrames> kByVersion[] = {
    // frame; f_back, f_code, f_lasti.
    {"3.10.", {-1, 24, 24, 32, 96}},
    // cframe, current_frame; previous, f_code, prev_instr.
    {"3.11.", {56, 8, 48, 32, 56}},
    {"3.12.", {56, 0, 8, 0, 56}},
    // current_frame; previous, f_executable, instr_ptr.
    {"3.13.", {-1, 72, 8, 0, 56}},
    {"3.14.", {-1, 72, 8, 0, 56}},
    {"3.15.", {-1, 72, 8, 0, 56}},
};

}  // namespace

const InterpreterFrames* InterpreterFrames::OfThisPython() {
  for (const auto& [version, frames] : kByVersion) {
    if (absl::StartsWith(Py_GetVersion(), version)) return &frames;
  }
  return nullptr;
}

}  // namespace nanhound
