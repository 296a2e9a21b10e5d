#include "replay/replayer.h"

#include <ATen/Parallel.h>

#include <exception>
#include <optional>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "proto/base/status_macros.h"
#include "proto/base/text.h"
#include "proto/slice.h"
#include "replay/cure_oracle.h"
#include "replay/loaded_slice.h"
#include "replay/origin_check.h"
#include "replay/remedy_search.h"
#include "replay/side_by_side.h"
#include "replay/step_comparison.h"

namespace nanhound::replay {
namespace {

// Smaller slices gain nothing from threads, and on a busy machine they spend
// most of their time waiting for them.
constexpr int64_t kThreadedBytes = 8 << 20;

template <typename Function>
auto WithoutExceptions(Function function) -> decltype(function()) {
  std::string message;
  try {
    return function();
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return absl::AbortedError(absl::StrCat(
      "the replay failed: ", Printable(message.substr(0, message.find('\n')))));
}

bool HasTensors(const pb::Slice& slice) {
  bool loads = false;
  for (const pb::Op& op : slice.ops()) {
    for (const pb::Tensor* tensor : AllTensors(op)) {
      if (tensor->blob() != 0) return true;
    }
    loads |= !op.loads().empty();
  }
  return !loads;
}

std::optional<std::string> WhyNothingToReplay(const pb::Finding& finding) {
  const pb::Slice& slice = finding.slice();
  if (finding.has_compiled_graph()) {
    return "only torch.compile's kernels give the value; nanhound export "
           "writes a script that compiles them again";
  }
  if (finding.outside_dispatcher() && !slice.ops().empty()) {
    return "only the kernel gives the value; nanhound export writes its inputs";
  }
  if (!slice.ops().empty()) {
    if (HasTensors(slice)) return std::nullopt;
    return "the trace holds no tensors, as with --no-tensors or when the "
           "device "
           "died before they were saved";
  }
  if (finding.kind() == pb::KIND_PROGRAM_ERROR) {
    return "the program raised outside any op";
  }
  if (finding.outside_dispatcher()) {
    return "a kernel outside the dispatcher wrote the value; if it is compiled "
           "code, run again with --eager";
  }
  if (finding.received()) {
    return "the value came from another process, whose trace is missing";
  }
  if (!slice.cuts().empty()) return Printable(absl::StrJoin(slice.cuts(), " "));
  return "the trace holds no slice for this finding, as with --no-tensors";
}

absl::StatusOr<OriginCheck> WithOriginAlone(
    const LoadedSlice& whole, const TraceReader& trace,
    const std::string& device,
    absl::FunctionRef<absl::StatusOr<OriginCheck>(LoadedSlice&)> check) {
  return WithoutExceptions([&]() -> absl::StatusOr<OriginCheck> {
    const pb::Slice alone = OriginAlone(whole.slice());
    NANHOUND_ASSIGN_OR_RETURN(
        const std::unique_ptr<LoadedSlice> origin,
        LoadedSlice::Create(alone, trace, device, whole.asserted()));
    return check(*origin);
  });
}

}  // namespace

struct Replayer::State {
  std::unique_ptr<LoadedSlice> loaded;
  std::optional<CureOracle> oracle;
};

Replayer::Replayer(const pb::Finding& finding, const TraceReader& trace)
    : finding_(finding), trace_(trace), state_(std::make_unique<State>()) {}

Replayer::~Replayer() = default;

absl::StatusOr<std::unique_ptr<Replayer>> Replayer::Create(
    const pb::Finding& finding, const TraceReader& trace,
    const std::string& device) {
  if (const auto reason = WhyNothingToReplay(finding)) {
    return absl::FailedPreconditionError(
        absl::StrCat("there is nothing to replay: ", *reason));
  }
  auto replayer = absl::WrapUnique(new Replayer(finding, trace));
  NANHOUND_ASSIGN_OR_RETURN(
      replayer->state_->loaded, WithoutExceptions([&] {
        ApplySettings(trace.header().environment());
        ApplySettings(finding.environment());
        return LoadedSlice::Create(
            finding.slice(), trace, device,
            finding.damage().type() == pb::Damage::DEVICE_ASSERT);
      }));
  if (replayer->state_->loaded->peak_bytes() < kThreadedBytes) {
    at::set_num_threads(1);
  }
  return replayer;
}

std::string Replayer::device() const { return state_->loaded->device().str(); }

bool Replayer::device_differs() const {
  return state_->loaded->device_differs();
}

absl::StatusOr<std::vector<RunResult>> Replayer::Compare(
    const std::vector<std::string>& what_ifs) {
  return WithoutExceptions([&] {
    return RunSideBySide(*state_->loaded, what_ifs,
                         [](int, const std::vector<Execution*>&) {});
  });
}

absl::StatusOr<pb::Comparison> Replayer::CompareStep(Depth depth) {
  NANHOUND_ASSIGN_OR_RETURN(pb::Comparison comparison, WithoutExceptions([&] {
                              return CompareWithFp32(*state_->loaded, depth);
                            }));
  comparison.set_step(finding_.has_instability()
                          ? finding_.instability().saved_step()
                          : finding_.step());
  return comparison;
}

absl::StatusOr<OriginCheck> Replayer::ReproduceOriginAlone() {
  return WithOriginAlone(*state_->loaded, trace_, device(), Reproduce);
}

absl::StatusOr<OriginCheck> Replayer::CheckOriginAlone(
    const std::vector<std::string>& what_ifs) {
  return WithOriginAlone(
      *state_->loaded, trace_, device(),
      [&](LoadedSlice& origin) { return CheckOrigin(origin, what_ifs); });
}

absl::StatusOr<int> Replayer::FirstSuspect() {
  return WithoutExceptions([&]() -> absl::StatusOr<int> {
    if (!state_->oracle) {
      NANHOUND_ASSIGN_OR_RETURN(CureOracle oracle,
                                CureOracle::Create(*state_->loaded));
      state_->oracle.emplace(std::move(oracle));
    }
    return state_->oracle->first();
  });
}

absl::StatusOr<Trial> Replayer::Try(const PrecisionPlan& plan) {
  NANHOUND_RETURN_IF_ERROR(FirstSuspect().status());
  return WithoutExceptions([&] { return state_->oracle->Try(plan); });
}

absl::StatusOr<std::vector<pb::Remedy>> Replayer::TestRemedies(
    bool fp32_cures) {
  return WithoutExceptions(
      [&] { return SearchForRemedies(finding_, *state_->loaded, fp32_cures); });
}

}  // namespace nanhound::replay
