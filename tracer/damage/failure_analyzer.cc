#include "tracer/damage/failure_analyzer.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "proto/names.h"
#include "tracer/finding/failure_facts.h"
#include "tracer/record/assert_guards.h"
#include "tracer/site/launch_log.h"
#include "tracer/site/site_table.h"
#include "tracer/tape/restore.h"

namespace nanhound {
namespace {

constexpr size_t kFailuresKept = 8;
constexpr char kAssertMessage[] = "device-side assert triggered";

// How far back the unnamed arguments of a failing call are looked for.
constexpr size_t kOpsOfOneLine = 64;

// Whether the op accepts the same arguments once they are made finite. It is
// tried on the host, where a failure does no harm.
bool PassesIfFinite(const Op& op) {
  const OpInfo& info = op.kind()->info;
  if (op.random || op.partly_traced || !info.Has(OpFact::kNoSideEffects))
    return false;
  try {
    Stack stack = RebuildArguments(op, {}, [](const Operand& input) {
      const at::Tensor tensor = Restore(input)
                                    .value_or(at::Tensor())
                                    .to(at::kCPU, false, /*copy=*/true);
      return input.value->dirty() ? tensor.nan_to_num(1, 1, -1) : tensor;
    });
    info.Call(&stack);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

// Whether an exception's `text` holds an op's error `message`. Python keeps
// only its first line for sure, and renames types such as CPUHalfType in it.
bool Quotes(absl::string_view text, absl::string_view message) {
  const absl::string_view line = message.substr(0, message.find('\n'));
  size_t at = 0;
  for (absl::string_view word : absl::StrSplit(line, ' ')) {
    if (absl::StrContains(word, "Type")) continue;
    at = text.find(word, at);
    if (at == absl::string_view::npos) return false;
    at += word.size();
  }
  return at > 0;
}

// The chain that made the op fail, if one did.
Chain CauseOfFailure(const Op& op, const pb::Failure& facts) {
  const Taint taint = TaintOfInputs(op);
  Chain chain = taint.chains[kInteger];
  if (chain && chain->birth->habitual && !facts.has_bad_index()) {
    chain = nullptr;
  }
  if (!chain && IsReal(taint.Worst()) &&
      (op.kind()->asserts == Asserts::kOnValues || PassesIfFinite(op))) {
    chain = taint.Worst();
  }
  return IsReal(chain) ? chain : nullptr;
}

bool DestroyedContext(const Op& op) {
  if (op.kind() == nullptr || op.kind()->asserts == Asserts::kNever) {
    return false;
  }
  if (op.kind()->asserts == Asserts::kOnIndices) return BadGuardOf(op);
  // Its kernels never ran if an earlier one failed.
  if (op.started && !op.started->Ready()) return false;
  return op.finished ? !op.finished->Ready() : !op.error.empty();
}

}  // namespace

void FailureAnalyzer::BeforeOp(const Shared<Op>& op, Arguments arguments) {
  const Asserts asserts = op->kind()->asserts;
  if (asserts == Asserts::kNever || GpuInput(*op) == nullptr) return;
  QueueGuards(*op, arguments, scans_);
  if (asserts != Asserts::kOnIndices) op->started = QueueMarker(*op, scans_);
  const bool from_float =
      !op->guards.empty() &&
      std::any_of(op->inputs.begin(), op->inputs.end(), [](const Operand& in) {
        return in.value && in.value->from_float;
      });
  if (!from_float && asserts != Asserts::kOnValues) return;

  // A NaN may be about to make the op assert. Its inputs can be saved only
  // before that, so find out now.
  auto check = MakeShared<Op>();
  check->sequence = op->sequence;
  check->context = op->context;
  check->context.own.op = nullptr;
  std::copy_if(op->inputs.begin(), op->inputs.end(),
               std::back_inserter(check->inputs), [&](const Operand& input) {
                 return input.value && (!from_float || !input.value->is_float);
               });
  window_->Append(std::move(check));
  window_->Drain();
  for (const IndexGuard& guard : op->guards) {
    if (!guard.check->Wait(absl::Seconds(30)).ok()) return;
  }
  if (from_float ? BadGuardOf(*op) == nullptr : !TaintOfInputs(*op).Worst()) {
    return;
  }
  op->error = kAssertMessage;
  prepared_report_ =
      PrepareFailure(op, FactsOf(*op), pb::Damage::DEVICE_ASSERT);
  prepared_sequence_ = op->sequence;
  op->error.clear();
}

void FailureAnalyzer::AfterOp(Op& op) {
  const Asserts asserts = op.kind()->asserts;
  const Operand* input = asserts == Asserts::kNever ? nullptr : GpuInput(op);
  if (input == nullptr) return;
  if (asserts != Asserts::kOnIndices) {
    op.finished = QueueMarker(op, scans_);
    if (!op.finished) op.error = std::string{scans_->health().message()};
  }
  if (prepared_report_ && prepared_sequence_ == op.sequence) {
    scans_->CheckHealth(input->device);
    if (scans_->health().ok()) prepared_report_.reset();
  }
}

void FailureAnalyzer::NoteFailure(const Shared<Op>& op, Arguments arguments) {
  if (GpuInput(*op) == nullptr) QueueGuards(*op, arguments, scans_);
  for (const IndexGuard& guard : op->guards) {
    guard.check->Wait(absl::Seconds(1)).IgnoreError();
  }
  if (failures_.size() == kFailuresKept) failures_.pop_front();
  failures_.push_back({op, op->context, FactsOf(*op)});
}

Report FailureAnalyzer::PrepareFailure(const Shared<Op>& op, pb::Failure facts,
                                       pb::Damage::Type type) {
  FindingRequest found{.chain = CauseOfFailure(*op, facts),
                       .end = {.last = op}};
  if (found.chain) found.chain->birth->damaging = true;
  found.damage.set_type(type);
  found.damage.set_step(op->context.step);
  *found.damage.mutable_site() = *facts.mutable_site() = FullSite(op->context);
  found.encoding.rescued = RescuedIndices(*op);
  Report report = findings_->Prepare(std::move(found));
  *report.draft.finding.mutable_failure() = std::move(facts);
  return report;
}

void FailureAnalyzer::ReportLostDevice() {
  MarkGpuLost();
  const auto& ops = scans_->ops();
  const auto found = std::find_if(ops.begin(), ops.end(), [&](const auto& op) {
    return DestroyedContext(*op);
  });
  const Shared<Op> culprit = found == ops.end() ? nullptr : *found;
  if (!culprit) ReportUnknownKernel();
  scans_->Abandon();
  // Later ops never ran, so what they seem to show is noise.
  while (culprit && !ops.empty() && ops.front() != culprit) {
    window_->Settle(scans_->PopSettled());
  }
  if (!culprit) return;

  culprit->error = std::string{scans_->health().message()};
  Report report = prepared_report_ && prepared_sequence_ == culprit->sequence
                      ? *std::move(prepared_report_)
                      : PrepareFailure(culprit, FactsOf(*culprit),
                                       pb::Damage::DEVICE_ASSERT);
  for (const std::string& kernel :
       LaunchLog::Get().KernelsOf(culprit->sequence)) {
    report.draft.finding.mutable_failure()->add_kernels(kernel);
  }
  findings_->Save(std::move(report));
}

void FailureAnalyzer::ReportUnknownKernel() {
  Report report;
  pb::Finding& finding = report.draft.finding;
  const auto& ops = scans_->ops();
  const std::optional<ForeignLaunch> launch = LaunchLog::Get().LastForeign();
  if (launch && (ops.empty() || launch->sequence + 1 >= ops.front()->sequence ||
                 !ops.front()->kind())) {
    *finding.mutable_site() = FullSite(launch->context);
    finding.mutable_site()->set_op(*launch->kernel);
    finding.mutable_failure()->add_kernels(*launch->kernel);
    finding.set_outside_dispatcher(true);
    finding.add_notes(
        "No op was seen to fail, and this is the last kernel launched outside "
        "any op. CUDA_LAUNCH_BLOCKING=1 makes sure of it.");
  } else {
    finding.add_notes(
        "The kernel that failed is not known. CUDA_LAUNCH_BLOCKING=1 makes its "
        "op raise at once.");
    // If that is set already, the last op raised the error itself.
    if (!ops.empty() && !ops.back()->error.empty()) {
      *finding.mutable_site() = FullSite(ops.back()->context);
    }
  }
  finding.set_kind(pb::KIND_OP_ERROR);
  finding.set_step(ops.empty() ? 0 : ops.back()->context.step);
  finding.mutable_damage()->set_type(pb::Damage::DEVICE_ASSERT);
  finding.mutable_damage()->set_step(finding.step());
  finding.mutable_failure()->set_message(
      std::string{scans_->health().message()});
  *finding.mutable_failure()->mutable_site() = finding.site();
  findings_->Save(std::move(report));
}

void FailureAnalyzer::ReportException(ProgramError error, const Op& variables) {
  pb::Finding& exception = error.finding;
  for (auto failure = failures_.rbegin(); failure != failures_.rend();
       ++failure) {
    if (!Quotes(error.messages, failure->facts.message())) continue;
    failure->facts.set_exception_type(exception.failure().exception_type());
    if (const Shared<Op> op = failure->op.lock()) {
      findings_->Save(PrepareFailure(op, failure->facts, pb::Damage::OP_ERROR));
      return;
    }
    exception.set_kind(pb::KIND_OP_ERROR);
    exception.set_step(failure->context.step);
    *exception.mutable_failure() = failure->facts;
    *exception.mutable_site() = *exception.mutable_failure()->mutable_site() =
        FullSite(failure->context);
    exception.mutable_damage()->set_type(pb::Damage::OP_ERROR);
    exception.mutable_damage()->set_step(exception.step());
    findings_->Save({{std::move(exception)}});
    return;
  }
  ReportProgramError(std::move(error), variables);
}

void FailureAnalyzer::AddDtypes(ProgramError& error,
                                const Op& variables) const {
  pb::Failure& failure = *error.finding.mutable_failure();
  const pb::Frame& line = error.finding.site().frame();
  // What the failing line computed and no op has read was meant for the call.
  const std::deque<Shared<Op>>& ops = window_->settled();
  for (size_t i = ops.size() - std::min(ops.size(), kOpsOfOneLine);
       i < ops.size(); ++i) {
    const Op& op = *ops[i];
    if (op.outputs.empty() || op.outputs[0].value->read ||
        !op.outputs[0].value->is_float)
      continue;
    if (absl::c_any_of(SiteTable::Get().Frames(op.context.own.stack),
                       [&](const pb::Frame& frame) {
                         return frame.line() == line.line() &&
                                frame.file() == line.file();
                       })) {
      *failure.add_dtypes() = DtypeSourceOf(
          op.outputs[0], absl::StrCat("a result of ", op.kind()->info.stem()));
    }
  }
  for (const Operand& input : variables.inputs) {
    const std::string role = SiteTable::Get().Name(input.role.name);
    *failure.add_dtypes() =
        DtypeSourceOf(input, role.empty() ? error.names[input.slot] : role);
  }
}

void FailureAnalyzer::ReportProgramError(ProgramError error,
                                         const Op& variables) {
  pb::Finding& exception = error.finding;
  const int64_t step = variables.context.step;
  std::vector<pb::Frame*> frames;
  for (pb::Frame& frame : *exception.mutable_stack()) {
    SiteTable::Get().AddText(&frame);
    frames.push_back(&frame);
  }
  pb::Site* site = exception.mutable_site();
  SiteTable::Get().Locate(frames, site);
  exception.set_kind(pb::KIND_PROGRAM_ERROR);
  exception.set_step(step);
  pb::Damage* damage = exception.mutable_damage();
  damage->set_type(pb::Damage::EXCEPTION);
  damage->set_step(step);
  *damage->mutable_site() = *exception.mutable_failure()->mutable_site() =
      *site;

  // The program's own check, such as `assert loss.isfinite()`, met a chain.
  const ValueOnChain* read = damage_->escapes().just_read();
  if (read != nullptr && error.topic == ProgramError::Topic::kValues) {
    read->chain->birth->damaging = true;
    Report report = findings_->Prepare({.chain = read->chain,
                                        .damage = *damage,
                                        .end = {.damaged = read->value}});
    *report.draft.finding.mutable_failure() = exception.failure();
    findings_->Save(std::move(report));
    return;
  }
  if (error.topic == ProgramError::Topic::kDtypes) AddDtypes(error, variables);
  const Chain& chain = damage_->tracker().latest();
  const bool recent = chain && chain->hop.context.step + 1 >= step;
  if (recent && !chain->birth->habitual && !chain->birth->damaging &&
      !chain->birth->scaled) {
    const pb::Site born = SiteTable::Get().SiteOf(chain->birth->context);
    exception.add_notes(absl::StrCat("A non-finite value from ", born.op(),
                                     " at ", Place(born.source()),
                                     " had done no damage by then."));
  }
  findings_->Save({{std::move(exception)}});
}

}  // namespace nanhound
