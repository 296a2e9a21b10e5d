#include "tracer/damage/damage_detector.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "absl/strings/str_cat.h"
#include "proto/base/text.h"
#include "proto/dtype.h"
#include "tracer/site/site_table.h"
#include "tracer/tape/scan_item.h"
#include "tracer/tape/storage_version.h"

namespace nanhound {
namespace {

constexpr uint64_t kMaxOpsBetweenReviews = 4096;
constexpr int kSkipsThatAreDamage = 3;
// If an overflow outlasts a scale this low, the scale is not its cause.
constexpr double kHopelessScale = 1e-3;
constexpr size_t kHarmlessSitesNamed = 3;

pb::Damage DamageAt(const OpContext& context, Role role, const Value& value) {
  pb::Damage damage;
  damage.set_type(role.type);
  damage.set_step(context.step);
  damage.set_name(SiteTable::Get().Name(role.name));
  *damage.mutable_site() = SiteTable::Get().SiteOf(context);
  *damage.mutable_census() = ToProto(value.census);
  return damage;
}

Chain WorstOf(const Value& value) {
  return value.chains() ? value.chains()->Worst() : nullptr;
}

// Whether a non-finite operand leaves a tensor with this role worse than it
// was.
bool IsNewlySpoilt(Role role, const Operand& operand) {
  const Value& value = *operand.value;
  // Such as log() of zeros and ones. One that is -inf throughout hides nothing.
  const bool is_mask =
      role.type == pb::Damage::BUFFER && value.is_mask() &&
      value.census.neg_inf < static_cast<uint64_t>(value.region.elements());
  return !is_mask && !(operand.replaced && operand.replaced->dirty());
}

bool IsHopeless(const Op& update) {
  const absl::StatusOr<at::Tensor> scale = Restore(update.inputs.front());
  return scale.ok() && scale->item<double>() < kHopelessScale;
}

}  // namespace

DamageDetector::DamageDetector(const pb::Options& options,
                               StorageTable* storages,
                               const ScanQueue* verdicts,
                               FindingBuilder* reporter,
                               MagnitudeHistory* history)
    : stop_at_first_(options.stop_at_first()),
      fp16_range_(options.fp16_range()),
      save_every_op_(options.save_every_op()),
      storages_(storages),
      scans_(verdicts),
      findings_(reporter),
      history_(history),
      birth_ops_(reporter->slice_bytes(),
                 [this](const BirthOps& evidence) { OnHarmless(evidence); }),
      tracker_(&birth_ops_) {
  findings_->add_ignored = [this](pb::Finding* finding) {
    AddIgnored(finding);
  };
}

void DamageDetector::OnSettled(const Shared<Op>& op) {
  birth_ops_.NoteSettled(*op);
  tracker_.Follow(op);
  const OpTraits* kind = op->kind();
  if (kind == nullptr) {
    JudgeCheck(*op);
  } else {
    for (size_t i = 0; i < op->outputs.size(); ++i) {
      if (op->outputs[i].value->chains()) JudgeOutput(op, i);
      if (fp16_range_) JudgeRange(op, i);
    }
    if (save_every_op_ && !op->outputs.empty()) {
      findings_->Save(findings_->Prepare({.severity = pb::WARNING,
                                          .kind = pb::KIND_UNSPECIFIED,
                                          .end = {.last = op}}));
    }
    if (op->sends) JudgeSending(*op);
    if (kind->unscales) NoteGradients(*op);
    if (kind->updates_scale) JudgeSkippedStep(*op);
    if (op->sampled) history_->Add(*op);
  }
  if (op->context.step > step_ ||
      ++ops_since_review_ >= kMaxOpsBetweenReviews) {
    step_ = op->context.step;
    Review();
  }
}

void DamageDetector::JudgeCheck(const Op& check) {
  if (check.check.type == pb::Damage::LOSS) {
    saw_backward_ = true;
    nan_output_.reset();
  }
  for (const Operand& input : check.inputs) {
    if (!input.value || !input.value->chains()) continue;
    FindingRequest found{
        .chain = WorstOf(*input.value),
        .damage = DamageAt(check.context, check.check, *input.value),
        .end = {.damaged = input.value}};
    const Birth& birth = *found.chain->birth;
    switch (check.check.type) {
      case pb::Damage::NONE:
        break;
      case pb::Damage::LOSS:
        // A half-precision loss can overflow as GradScaler multiplies it.
        if (!birth.scaled || birth.context.phase == pb::BACKWARD) {
          Save(std::move(found));
        }
        break;
      case pb::Damage::MODULE_OUTPUT:
        found.chain = input.value->taint->chains[kNan];
        if (saw_backward_ || !IsReal(found.chain)) break;
        found.chain->birth->damaging = true;
        if (!nan_output_) nan_output_ = findings_->Prepare(std::move(found));
        break;
      default:
        if (IsReal(found.chain) && birth.entry == ValueSource::kComputed &&
            IsNewlySpoilt(check.check, input)) {
          Save(std::move(found));
        }
    }
  }
}

void DamageDetector::JudgeOutput(const Shared<Op>& op, size_t index) {
  const Operand& output = op->outputs[index];
  const Chain chain = WorstOf(*output.value);
  const Birth& birth = *chain->birth;
  // Copying a checkpoint into place is not computing.
  const bool loaded = birth.entry != ValueSource::kComputed &&
                      op->kind()->copies && op->context.phase != pb::OPTIMIZER;
  // A mask may be kept in a buffer, but no constant belongs in an update.
  const bool unwanted = IsReal(chain) || (op->context.phase == pb::OPTIMIZER &&
                                          op->constants.clean());
  const bool spoils = output.in_place && output.value->is_float &&
                      output.role.type != pb::Damage::NONE && unwanted &&
                      !loaded && IsNewlySpoilt(output.role, output);
  if (!spoils && !stop_at_first_) return;
  Save({.chain = chain,
        .damage =
            DamageAt(op->context, spoils ? output.role : Role(), *output.value),
        .end = {.damaged = output.value}});
}

void DamageDetector::JudgeRange(const Shared<Op>& op, size_t index) {
  const auto beyond = [](const Operand& operand) {
    return operand.value && operand.value->census.max_abs > kFloat16Largest;
  };
  const Operand& output = op->outputs[index];
  // Only the op that crosses the line is named, and not GradScaler's own.
  if (!beyond(output) || output.dtype == at::kDouble || op->scales_loss ||
      op->kind()->updates_scale ||
      std::any_of(op->inputs.begin(), op->inputs.end(), beyond) ||
      findings_->CountRepeat(pb::WARNING, SiteTable::Get().SiteKey(op->context),
                             op->context.step)) {
    return;
  }
  findings_->Save(
      findings_->Prepare({.severity = pb::WARNING,
                          .kind = pb::KIND_FP16_RANGE,
                          .damage = DamageAt(op->context, {}, *output.value),
                          .end = {.last = op}}));
}

void DamageDetector::JudgeSending(const Op& op) {
  for (const Operand& input : op.inputs) {
    const Chain chain = input.value ? WorstOf(*input.value) : nullptr;
    if (!IsReal(chain) || chain->birth->scaled ||
        chain->birth->entry == ValueSource::kReceived) {
      continue;
    }
    Save({.severity = pb::SENT,
          .chain = chain,
          .damage =
              DamageAt(op.context, {pb::Damage::LEFT_PROCESS}, *input.value),
          .end = {.damaged = input.value}});
  }
}

void DamageDetector::NoteGradients(const Op& op) {
  // The inputs, since an op that only checks them is no part of the fault.
  for (const Operand& input : op.inputs) {
    const Chain chain = input.value ? WorstOf(*input.value) : nullptr;
    if (Worse(skipped_.chain, chain) == skipped_.chain) continue;
    skipped_.chain = chain;
    skipped_.gradient = input.value;
  }
}

void DamageDetector::JudgeSkippedStep(const Op& op) {
  const Chain chain = std::exchange(skipped_.chain, nullptr);
  const Shared<Value> gradient = std::move(skipped_.gradient);
  if (!chain) {
    skipped_.in_a_row = 0;
    return;
  }
  Birth& birth = *chain->birth;
  std::optional<BirthKind> diagnosis;
  if (birth.scaled && skipped_.in_a_row < kSkipsThatAreDamage) {
    diagnosis = KindOf(birth);
    if (!diagnosis->fails_when_wide && !IsHopeless(op)) {
      if (skipped_.probes++ == 0) skipped_.first_probe = birth.context.step;
      skipped_.last_probe = birth.context.step;
      skipped_.in_a_row = 0;
      return;
    }
  }
  birth.damaging = true;
  if (++skipped_.in_a_row < kSkipsThatAreDamage) return;
  FindingRequest found{
      .chain = chain,
      .diagnosis = std::move(diagnosis),
      .damage = DamageAt(op.context, {pb::Damage::SKIPPED_STEPS}, *gradient),
      .end = {.damaged = gradient}};
  found.damage.set_skipped_steps(skipped_.in_a_row);
  Save(std::move(found));
}

void DamageDetector::Save(FindingRequest found) {
  Birth& birth = *found.chain->birth;
  birth.damaging |= found.severity == pb::INCIDENT;
  if (findings_->CountRepeat(found.severity,
                             SiteTable::Get().SiteKey(birth.context),
                             found.damage.step())) {
    return;
  }
  findings_->Save(findings_->Prepare(std::move(found)));
}

void DamageDetector::Review() {
  ops_since_review_ = 0;
  absl::flat_hash_set<const Birth*> live;
  const auto note = [&](const Value& value) {
    if (!value.taint) return;
    for (const Chain& chain : value.taint->chains) {
      if (chain) live.insert(chain->birth.get());
    }
  };
  if (!birth_ops_.empty()) {
    if (skipped_.chain) live.insert(skipped_.chain->birth.get());
    storages_->ForEachLiveValue(note);
    for (const auto& op : scans_->ops()) {
      for (const Operand& input : op->inputs) {
        if (!input.value) continue;
        note(*input.value);
        for (const auto& source : input.value->sources) note(*source);
      }
    }
  }
  birth_ops_.Review(live);
}

void DamageDetector::OnHarmless(const BirthOps& evidence) {
  const Birth& birth = *evidence.birth;
  if (birth.scaled) return;
  if (harmless_.size() < kHarmlessSitesNamed &&
      !harmless_.contains(evidence.site)) {
    const pb::Site site = SiteTable::Get().SiteOf(birth.context);
    harmless_[evidence.site] =
        absl::StrCat("harmless ", birth.infinite() ? "infinities" : "NaNs",
                     " from ", site.op(), " at ", Place(site.frame()));
  }
  if (!evidence.vanished_chain || birth.entry != ValueSource::kComputed ||
      findings_->CountRepeat(pb::WARNING, evidence.site, birth.context.step)) {
    return;
  }
  // A site that has shown only poles so far is looked at ever more rarely.
  const bool surely_overflow =
      birth.infinite() && !birth.context.own.op->has_poles;
  if (!std::has_single_bit(++vanishings_[evidence.site]) && !surely_overflow) {
    return;
  }
  BirthKind diagnosis = KindOf(birth);
  if (diagnosis.kind != pb::KIND_OVERFLOW) return;
  const OutputRef& end = evidence.vanished_at;
  findings_->Save(findings_->Prepare(
      {.severity = pb::WARNING,
       .chain = evidence.vanished_chain,
       .diagnosis = std::move(diagnosis),
       .damage = DamageAt(end.op->context, {pb::Damage::VANISHED},
                          *end.operand().value),
       .end = {.last = end.op, .last_output = end.output}}));
}

void DamageDetector::Finish() {
  if (nan_output_ && !findings_->saved_incident()) {
    findings_->Save(*std::exchange(nan_output_, std::nullopt));
  }
  birth_ops_.Review({});
}

void DamageDetector::AddIgnored(pb::Finding* finding) const {
  if (skipped_.probes == 1) {
    finding->add_ignored(
        absl::StrCat("GradScaler's overflow in step ", skipped_.first_probe));
  } else if (skipped_.probes > 1) {
    finding->add_ignored(absl::StrCat("GradScaler's overflows in steps ",
                                      skipped_.first_probe, "-",
                                      skipped_.last_probe));
  }
  if (const uint64_t count = tracker_.constants()) {
    finding->add_ignored(absl::StrCat(count, " deliberate constant",
                                      count == 1 ? "" : "s",
                                      ", such as a -inf mask"));
  }
  const std::string own = absl::StrCat(finding->site().op(), " at ",
                                       Place(finding->site().frame()));
  for (const auto& [site, phrase] : harmless_) {
    if (!phrase.ends_with(own)) finding->add_ignored(phrase);
  }
}

}  // namespace nanhound
