#include "tracer/base/coverage.h"

#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "proto/base/text.h"
#include "tracer/base/log.h"

namespace nanhound {
namespace {

constexpr size_t kMaxGaps = 64;

struct GapText {
  absl::string_view what;
  absl::string_view remedy;
  // A fault may have passed unnoticed, so the run is never called clean.
  bool blinding = false;
};

GapText TextOf(Gap gap) {
  constexpr absl::string_view kSlower =
      "the run was slower, and slices may be shorter";
  constexpr absl::string_view kReport =
      "please report this, with `nanhound show --env`";
  switch (gap) {
    case Gap::kOpaqueResults:
      return {
          "results that are nested, quantized, compressed sparse or on another "
          "device",
          "a NaN in one is found where it reaches a plain tensor"};
    case Gap::kKernelNames:
      return {"the names of kernels, and launches outside any op"};
    case Gap::kKernelsOutsideOps:
      return {"kernels launched outside any op",
              "what they write is checked when an op reads it"};
    case Gap::kGoneBeforeScan:
      return {"tensors that were gone before they could be scanned"};
    case Gap::kSourceLines:
      return {"the source lines of ops, after too many different lines"};
    case Gap::kNoRoomForCopy:
      return {"inputs of in-place ops that there was no room to keep",
              "they are still checked; --window gives more room"};
    case Gap::kWindowShrank:
      return {"times the window shrank to leave the program its memory",
              kSlower};
    case Gap::kWindowGivenBack:
      return {"times the window was given back to an op short of memory",
              kSlower};
    case Gap::kTooManyFindings:
      return {"findings beyond the first 256, which were not saved"};
    case Gap::kTooManyReruns:
      return {"failed steps that were not rerun, as too many came in a row",
              "`nanhound run --keep-going` traces each one"};
    case Gap::kTooManyInstabilities:
      return {"instabilities beyond the first 16, which were not saved"};
    case Gap::kFaultInTracer:
      return {"some ops went unchecked after a fault in nanhound", kReport,
              true};
    case Gap::kTracingStopped:
      return {"all later ops: tracing stopped after repeated faults", kReport,
              true};
    case Gap::kGpuNotScanned:
      return {"a GPU could not be scanned", "run `nanhound doctor`", true};
    case Gap::kScanNotQueued:
      return {"a scan could not be queued", kReport, true};
    case Gap::kDeviceSilent:
      return {"verdicts were given up on",
              "look for a stream that waits for a stuck peer", true};
    case Gap::kHistory:
      return {"measurements for the run's history",
              "an instability may have gone unnoticed"};
  }
  return {};
}

absl::string_view FirstLine(absl::string_view text) {
  return text.substr(0, text.find('\n'));
}

}  // namespace

pb::Coverage::Gap& Coverage::Count(absl::string_view what, uint64_t count) {
  auto found = gaps_.find(std::string_view(what.data(), what.size()));
  if (found == gaps_.end()) {
    const std::string name = ValidUtf8(what);
    found = gaps_.try_emplace(name).first;
    found->second.set_what(name);
  }
  found->second.set_count(found->second.count() + count);
  return found->second;
}

void Coverage::Miss(Gap gap, uint64_t count, absl::string_view cause) {
  const GapText text = TextOf(gap);
  pb::Coverage::Gap& counted = Count(text.what, count);
  if (counted.count() > count) return;
  counted.set_blinding(text.blinding);
  counted.set_remedy(ValidUtf8(absl::StrCat(
      FirstLine(cause), cause.empty() || text.remedy.empty() ? "" : "; ",
      text.remedy)));
}

void Coverage::Fault(Gap gap, absl::string_view cause) {
  Miss(gap, 1, cause);
  if (std::exchange(warned_, true)) return;
  Tell(absl::StrCat("nanhound: warning: ", TextOf(gap).what, " (",
                    Printable(FirstLine(cause)), "). The program carries on."));
}

void Coverage::Miss(absl::string_view what, absl::string_view remedy,
                    uint64_t count) {
  pb::Coverage::Gap& counted =
      Count(gaps_.size() < kMaxGaps ? what : "others", count);
  if (counted.count() == count) counted.set_remedy(ValidUtf8(remedy));
}

pb::Coverage Coverage::ToProto() const {
  pb::Coverage coverage;
  for (const auto& [what, gap] : gaps_) *coverage.add_unchecked() = gap;
  coverage.set_written_bytes(written_bytes);
  coverage.set_scanned_bytes(scanned_bytes);
  coverage.set_copied_bytes(copied_bytes);
  coverage.set_peak_window_bytes(peak_window_bytes);
  return coverage;
}

}  // namespace nanhound
