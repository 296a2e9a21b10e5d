#include "tracer/finding/finding_builder.h"

#include <algorithm>
#include <exception>
#include <tuple>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "proto/base/text.h"
#include "proto/dtype.h"
#include "proto/names.h"
#include "tracer/base/device.h"
#include "tracer/base/log.h"
#include "tracer/finding/failure_facts.h"
#include "tracer/finding/launch_inputs.h"
#include "tracer/finding/slice_selector.h"
#include "tracer/provenance/bad_elements.h"
#include "tracer/site/site_table.h"
#include "tracer/tape/restore.h"

namespace nanhound {
namespace {

constexpr int64_t kDefaultSliceBytes = 512 << 20;
constexpr int64_t kDefaultWholeStepBytes = int64_t{8} << 30;
constexpr size_t kMaxFindings = 256;
constexpr size_t kMaxFindingsPerTest = 8;
// In slice budgets: once a trace is this large, findings have no tensors.
constexpr int64_t kRoomForWarnings = 4;
constexpr int64_t kRoomForIncidents = 12;

// The rest is left for the records that go with them.
int64_t BudgetOfTensors(int64_t slice_bytes) {
  return slice_bytes - slice_bytes / 64;
}

// For --fp16-range, whose origin has a large element but no bad one.
void FindElementBeyondFloat16(SliceRequest* request) {
  for (const Operand& output : request->origin->outputs) {
    if (output.value->census.max_abs <= kFloat16Largest) continue;
    const absl::StatusOr<at::Tensor> tensor = Restore(output);
    if (!tensor.ok()) return;
    try {
      if (const auto element = FirstElementBeyond(*tensor, kFloat16Largest)) {
        request->faulty = &output;
        request->faulty_index = {element->index().begin(),
                                 element->index().end()};
        request->position = request->origin->PositionOf(output);
      }
    } catch (const std::exception&) {
      // There was no memory to look, so the batch will not be cut.
    }
    return;
  }
}

bool IsError(const pb::Damage& damage) {
  return damage.type() == pb::Damage::OP_ERROR ||
         damage.type() == pb::Damage::DEVICE_ASSERT ||
         damage.type() == pb::Damage::EXCEPTION;
}

std::string Headline(const pb::Finding& finding) {
  const pb::Site& site = finding.site();
  return absl::StrCat("nanhound: ", Name(finding.severity()), " at step ",
                      finding.step(), ": ", Name(finding.kind()),
                      site.op().empty() ? "" : " in ", Printable(site.op()),
                      " at ", Place(site.source()));
}

}  // namespace

int64_t SliceBytes(const pb::Options& options) {
  if (options.has_slice_bytes()) return options.slice_bytes();
  return options.whole_step() ? kDefaultWholeStepBytes : kDefaultSliceBytes;
}

FindingBuilder::FindingBuilder(const pb::Options& options, TraceOutput* output,
                               Coverage* coverage)
    : keep_going_(options.keep_going()),
      save_tensors_(!options.no_tensors()),
      whole_step_(options.whole_step()),
      slice_bytes_(SliceBytes(options)),
      output_(output),
      coverage_(coverage) {}

bool FindingBuilder::CountRepeat(pb::Severity severity, uint64_t site,
                                 int64_t step) {
  if (severity == pb::INCIDENT) {
    ++damage_count_;
    last_incident_step_ = step;
  }
  // The run is being stopped, and what else goes wrong meanwhile is noise.
  if (severity == pb::INCIDENT && has_incident_to_raise()) return true;
  if (IsHeld(severity, site) || held_.size() >= kMaxFindingsPerTest)
    return true;
  const auto found = saved_.find({severity, site});
  if (found != saved_.end()) {
    // One fault may damage many values in a step.
    pb::Summary::Repeats& repeats = found->second;
    repeats.set_count(repeats.count() + (step != repeats.last_step() ? 1 : 0));
    repeats.set_last_step(step);
    return true;
  }
  if (saved_.size() < kMaxFindings ||
      (severity == pb::INCIDENT && !saved_incident())) {
    return false;
  }
  coverage_->Miss(Gap::kTooManyFindings);
  return true;
}

void FindingBuilder::RepeatLastIncident(int64_t step) {
  if (last_incident_site_)
    CountRepeat(pb::INCIDENT, *last_incident_site_, step);
}

Report FindingBuilder::Prepare(FindingRequest found) {
  Report report;
  pb::Finding& finding = report.draft.finding;
  finding.set_severity(found.severity);
  *finding.mutable_damage() = found.damage;
  if (found.chain) {
    report.site = SiteTable::Get().SiteKey(found.chain->birth->context);
    DescribeBirth(found, batches_, &finding);
  } else {
    const Op& op = *(found.end.origin = found.end.last);
    const auto& operands = op.outputs.empty() ? op.inputs : op.outputs;
    report.site = SiteTable::Get().SiteKey(op.context);
    finding.set_kind(found.kind);
    DescribeOrigin(op.context,
                   operands.empty() ? at::kFloat : operands[0].dtype, &finding);
    if (found.kind == pb::KIND_FP16_RANGE) {
      FindElementBeyondFloat16(&found.end);
    } else if (!op.error.empty()) {
      std::tie(found.end.faulty, found.end.faulty_index) = FaultyElementOf(op);
    }
  }
  if (found.end.origin && found.end.origin->kind() != nullptr) {
    AddSlice(found, &report.draft);
  } else {
    AddInputsOfLaunch(found, &report.draft);
  }
  if (add_ignored) add_ignored(&finding);
  return report;
}

const char* FindingBuilder::WhyNoTensors(pb::Severity severity) const {
  if (!save_tensors_) return "No tensors were saved, because of --no-tensors.";
  const int64_t room =
      severity == pb::INCIDENT ? kRoomForIncidents : kRoomForWarnings;
  return std::cmp_greater(output_->blob_bytes(), room * slice_bytes_)
             ? "No tensors were saved: earlier findings took the room."
             : nullptr;
}

void FindingBuilder::AddInputsOfLaunch(const FindingRequest& found,
                                       Draft* draft) {
  if (!found.chain || !found.diagnosis || !found.diagnosis->launch ||
      WhyNoTensors(found.severity) != nullptr) {
    return;
  }
  const Birth& birth = *found.chain->birth;
  if (const Shared<Op> op = birth.op.lock()) {
    SaveInputsOfLaunch(*found.diagnosis->launch,
                       OperandOfBirth(birth, *op).storage, *tape,
                       BudgetOfTensors(slice_bytes_), draft);
  }
}

void FindingBuilder::AddSlice(FindingRequest& found, Draft* draft) {
  SliceRequest& request = found.end;
  const Op& origin = *request.origin;
  if (origin.kind()->info.type() == OpInfo::Type::kCollective) return;
  const char* why_no_tensors = WhyNoTensors(found.severity);
  if (why_no_tensors != nullptr) request.faulty = nullptr;
  const bool lost =
      std::any_of(origin.inputs.begin(), origin.inputs.end(),
                  [](const Operand& input) { return IsLost(input.device); });
  request.origin_only = lost || found.kind == pb::KIND_UNSPECIFIED ||
                        draft->finding.outside_dispatcher();
  request.whole_step =
      whole_step_ && !request.origin_only && found.severity == pb::INCIDENT;
  request.budget = BudgetOfTensors(slice_bytes_);
  const SliceChoice choice = ChooseSlice(request);
  // Of a lost device only the indices are left, however large the rest was.
  if (why_no_tensors == nullptr && !choice.origin_fits && !lost) {
    why_no_tensors =
        "No tensors were saved: the op's own exceed --slice, and it cannot be "
        "run on a part of the batch that fits.";
  }
  found.encoding.save_tensors = why_no_tensors == nullptr;
  found.encoding.budget = request.budget;
  pb::Slice& slice = *draft->finding.mutable_slice() =
      EncodeSlice(choice, origin, found.encoding, &draft->blobs);
  for (pb::Op& op : *slice.mutable_ops()) {
    SiteTable::Get().AddText(op.mutable_site());
  }
  // A kernel's inputs are whole as they are, since they are not for replay.
  if (draft->finding.outside_dispatcher() && !slice.inputs_lost()) {
    slice.clear_cuts();
    slice.clear_ancestors_cut();
    slice.clear_chain_cut();
  }
  if (why_no_tensors != nullptr) slice.add_cuts(why_no_tensors);
  if (!save_tensors_) {
    draft->finding.mutable_element()->clear_operands();
    draft->finding.mutable_element()->clear_true_value();
  }
}

void FindingBuilder::Save(Report report) {
  pb::Finding& finding = report.draft.finding;
  finding.MergeFrom(circumstances_);
  if (finding.severity() == pb::INCIDENT)
    last_incident_step_ = finding.damage().step();
  if (!circumstances_.test().empty()) {
    // The test runner reports any other failure better.
    if (finding.kind() != pb::KIND_PROGRAM_ERROR &&
        !IsHeld(finding.severity(), report.site)) {
      held_.push_back(std::move(report));
    }
    return;
  }
  finding.set_id(findings_++);
  pb::Summary::Repeats repeats;
  repeats.set_finding(finding.id());
  repeats.set_count(1);
  repeats.set_last_step(finding.damage().step());
  const auto [entry, first] =
      saved_.try_emplace({finding.severity(), report.site}, repeats);
  if (!first) finding.set_follows(entry->second.finding());

  if (finding.severity() == pb::INCIDENT) {
    // An error stops the program by itself.
    const bool stops =
        !keep_going_ && !runs_tests_ && !IsError(finding.damage());
    if (stops && !saved_incident()) to_raise_ = Headline(finding);
    last_incident_site_ = report.site;
    if (keep_going_) Tell(Headline(finding));
  }
  output_->Write(std::move(report.draft));
}

void FindingBuilder::NoteResume(std::optional<int64_t> steps) {
  circumstances_.set_resumed(true);
  if (steps) circumstances_.set_steps_before_resume(*steps);
}

void FindingBuilder::BeginTest(std::string name) {
  runs_tests_ = true;
  circumstances_.set_test(std::move(name));
}

void FindingBuilder::EndTest(bool failed) {
  circumstances_.clear_test();
  for (Report& report : std::exchange(held_, {})) {
    if (failed) Save(std::move(report));
  }
  last_incident_step_ = -1;
}

bool FindingBuilder::IsHeld(pb::Severity severity, uint64_t site) const {
  return absl::c_any_of(held_, [&](const Report& report) {
    return report.site == site && report.draft.finding.severity() == severity;
  });
}

bool FindingBuilder::HasIncidentAt(uint64_t site) const {
  return saved_.contains({pb::INCIDENT, site}) || IsHeld(pb::INCIDENT, site);
}

std::optional<std::string> FindingBuilder::TakeIncident() {
  return std::exchange(to_raise_, std::nullopt);
}

bool FindingBuilder::IsOrigin(uint64_t site) const {
  return saved_.contains({pb::INCIDENT, site}) ||
         saved_.contains({pb::WARNING, site});
}

void FindingBuilder::AddRepeats(pb::Summary* summary) const {
  for (const auto& [key, repeats] : saved_) *summary->add_repeats() = repeats;
}

}  // namespace nanhound
