#include "tracer/instability/instability_finder.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <string>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/cleanup/cleanup.h"
#include "absl/hash/hash.h"
#include "proto/names.h"
#include "tracer/site/site_table.h"
#include "tracer/tape/tensor_facts.h"

namespace nanhound {
namespace {

constexpr size_t kMostPasses = 1024;
constexpr size_t kMostObjectives = 8;  // At a time.
constexpr uint32_t kMostObjectivesEver = 64;
constexpr size_t kMostFindings = 16;
// Each stalls the program while its weights are copied. Those that are copied
// at a jump which then comes to nothing are counted apart.
constexpr int kMostStepsToKeep = 3;
constexpr int64_t kStepsOfRivalry = 20;

// A module that goes wrong again is a repeat, but each batch or rate is new.
uint64_t EventKey(const pb::Finding& finding) {
  const pb::Instability& instability = finding.instability();
  if (instability.by_batch() || !IsOfModule(instability.movements(0).measure()))
    return absl::HashOf(instability.optimizer(), finding.step());
  const pb::Instability::Movement& first = instability.movements(0);
  return absl::HashOf(instability.optimizer(), first.module(),
                      static_cast<int>(first.measure()));
}

}  // namespace

InstabilityFinder::InstabilityFinder(const pb::Options& options, Tracer* tracer)
    : tracer_(tracer),
      readings_(options.verdict_delay()),
      schedule_(SamplingInterval(options)),
      update_meter_(&readings_, &history_),
      steps_to_keep_(options.no_tensors() ? 0 : kMostStepsToKeep),
      jumps_to_keep_(steps_to_keep_) {}

void InstabilityFinder::Wait() {
  if (const absl::Status status = readings_.Wait(); !status.ok())
    tracer_->Miss(Gap::kHistory, status.message());
}

void InstabilityFinder::NoteLoss(const OpContext& context,
                                 const at::Tensor& loss, LossValue value) {
  update_meter_.NoteLoss();
  SampleLosses samples = std::exchange(sample_losses_, sample_losses_.Next());
  if (passes_.size() == kMostPasses || !IsReadable(loss)) return;
  if (!value) {
    value = std::make_shared<std::atomic<double>>(NAN);
    readings_.AddValue(
        loss, [value](absl::Span<const double> read) { *value = read[0]; });
  }
  passes_.push_back({context, std::move(value), std::move(samples)});
}

InstabilityFinder::Objective& InstabilityFinder::ObjectiveOf(
    const Update& update) {
  // A new model may lie where an old one was.
  objectives_.remove_if([&](const Objective& known) {
    return known.id == update.optimizer && update.first &&
           known.first_parameter && known.first_parameter->expired();
  });
  const auto found = absl::c_find_if(objectives_, [&](const Objective& known) {
    return known.id == update.optimizer;
  });
  if (found != objectives_.end()) {
    objectives_.splice(objectives_.begin(), objectives_, found);
    return objectives_.front();
  }
  if (objectives_.size() == kMostObjectives) objectives_.pop_back();
  Objective& objective = objectives_.emplace_front();
  objective.id = update.optimizer;
  objective.facts = {objectives_seen_++ % kMostObjectivesEver, step_};
  if (!update.parameters.empty())
    objective.first_parameter.emplace(update.parameters[0].getIntrusivePtr());
  return objective;
}

bool InstabilityFinder::Follow(Objective& objective,
                               absl::Span<const Pass> passes) {
  // A line search calls its closure again, with weights that it only tries.
  if (std::exchange(objective.last_step, step_) == step_) return false;
  double loss = 0;
  for (const Pass& pass : passes) loss += *pass.loss / passes.size();
  if (!std::isfinite(loss)) {
    Judge(objective, objective.course.Flush());
    Report({});
    return false;
  }
  history_.Add({pb::Series::LOSS, objective.facts.optimizer}, {step_, loss},
               passes.back().context);
  const Pass& worst = *absl::c_max_element(
      passes, [](const Pass& a, const Pass& b) { return *a.loss < *b.loss; });
  // An epoch's last batch may be far smaller than the others.
  const bool is_small =
      2 * worst.samples.batch_size() < objective.last_pass.batch_size();
  Judge(objective, objective.course.Add({step_, loss}, is_small));
  const bool jumped = objective.course.IsSuddenAt(step_);
  if (jumped) {
    objective.step.reset();
    objective.culprits =
        worst.samples.FindCulprits(objective.last_pass, readings_)
            .value_or(Culprits());
  }
  objective.last_pass = worst.samples;
  return jumped;
}

std::vector<std::string> InstabilityFinder::ModulesOf(
    const Update& update) const {
  std::vector<std::string> modules;
  for (const at::Tensor& parameter : update.parameters) {
    std::string& name = modules.emplace_back();
    if (const std::optional<Region> region = TracedRegionOf(parameter)) {
      name = SiteTable::Get().Name(
          tracer_->RoleOf(StorageOf(parameter), region->extent).name);
    }
    const size_t dot = name.rfind('.');
    name.resize(dot == std::string::npos ? 0 : dot);
  }
  return modules;
}

bool InstabilityFinder::BeforeUpdate(const Update& update) {
  // With no new loss, this optimizer has other weights for the same one.
  if (passes_.empty()) return false;
  Wait();
  const absl::Cleanup clear = [&] { passes_.clear(); };
  return Follow(ObjectiveOf(update), passes_) && steps_to_keep_ > 0 &&
         jumps_to_keep_ > 0;
}

void InstabilityFinder::MeasureUpdate(const Update& update) {
  if (objectives_.empty() || objectives_.front().last_step != step_) return;
  OpContext context = update.context;
  context.phase = pb::OPTIMIZER;
  context.step = step_;
  update_meter_.BeforeUpdate(
      update, objectives_.front().facts.optimizer, context,
      forward_ ? ModulesOf(update) : std::vector<std::string>());
}

void InstabilityFinder::KeepStep(Draft step) {
  --jumps_to_keep_;
  // The optimizer is about to overwrite them.
  for (at::Tensor& blob : step.blobs)
    blob = blob.to(at::kCPU, /*non_blocking=*/false, /*copy=*/true);
  step.finding.mutable_instability()->set_saved_step(step_);
  objectives_.front().step = std::move(step);
}

void InstabilityFinder::Judge(Objective& objective,
                              const std::optional<Departure>& departure) {
  if (!departure) return;
  std::optional<Draft> step = std::exchange(objective.step, std::nullopt);
  const Culprits culprits = std::exchange(objective.culprits, {});
  LossFacts& facts = objective.facts;
  facts.from_few_samples = culprits.few;
  facts.has_rival = absl::c_any_of(objectives_, [&](const Objective& other) {
    return &other != &objective && other.last_step > step_ - kStepsOfRivalry;
  });
  std::optional<Explanation> explanation = Explain(*departure, facts, history_);
  if (!explanation) return;
  objective.course.MarkReported();

  Draft draft;
  pb::Finding& finding = draft.finding;
  finding.set_severity(pb::WARNING);
  finding.set_kind(pb::KIND_INSTABILITY);
  finding.set_step(departure->step);
  const pb::Instability& instability = *finding.mutable_instability() =
      std::move(explanation->instability);
  if (const std::optional<OpContext>& context = explanation->context) {
    *finding.mutable_site() = FullSite(*context);
    AddStack(context->own.stack, finding.mutable_stack());
  } else {
    finding.mutable_site()->set_module(instability.movements(0).module());
  }
  if (instability.by_batch() && culprits.batch)
    culprits.batch->Name(culprits.rows, &finding);
  const bool repeats = events_.contains(EventKey(finding));
  if (!repeats && events_.size() == kMostFindings)
    return tracer_->Miss(Gap::kTooManyInstabilities, "");
  events_.insert(EventKey(finding));
  if (step && !repeats) --steps_to_keep_;
  if (repeats || step || steps_to_keep_ <= 0)
    return Save(std::move(draft), std::move(step).value_or(Draft()));
  unsaved_.push_back(std::move(draft));
}

void InstabilityFinder::Report(Draft step) {
  if (!step.finding.slice().ops().empty()) {
    --steps_to_keep_;
    step.finding.mutable_instability()->set_saved_step(step_);
  }
  for (Draft& draft : std::exchange(unsaved_, {}))
    Save(std::move(draft), std::exchange(step, {}));
}

void InstabilityFinder::Save(Draft draft, Draft step) {
  draft.finding.MergeFrom(step.finding);
  draft.blobs = std::move(step.blobs);
  tracer_->SetSeries(history_.ToProto());
  const uint64_t site = EventKey(draft.finding);
  tracer_->Save(std::move(draft), site);
}

void InstabilityFinder::BeginStep(int64_t step) {
  update_meter_.AfterUpdate();
  const bool moves =
      (forward_ && SignsMovedAt(history_, step_)) ||
      absl::c_any_of(objectives_, [&](const Objective& objective) {
        return objective.last_step == step_ &&
               (objective.course.is_departing() ||
                RateRoseSince(history_, objective.facts.optimizer,
                              schedule_.last()));
      });
  forward_.reset();
  step_ = step;
  if (schedule_.Samples(step_, moves))
    forward_.emplace(step_, &readings_, &history_);
  // The tracer may write a summary at these steps.
  if (std::has_single_bit<uint64_t>(step_))
    tracer_->SetSeries(history_.ToProto());
}

void InstabilityFinder::Flush() {
  Wait();
  passes_.clear();
  for (Objective& objective : objectives_)
    Judge(objective, objective.course.Flush());
  objectives_.clear();
  Report({});
  tracer_->SetSeries(history_.ToProto());
}

}  // namespace nanhound
