#include "tracer/damage/damage_detector.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "absl/strings/str_cat.h"
#include "proto/dtype.h"
#include "proto/names.h"
#include "tracer/damage/damage_record.h"
#include "tracer/site/site_table.h"
#include "tracer/tape/op_part.h"

namespace nanhound {
namespace {

constexpr uint64_t kMaxOpsBetweenReviews = 4096;
constexpr size_t kHarmlessSitesNamed = 3;
constexpr size_t kMaxDeferred = 16;

// What it is when a computed value turns a tensor with a role non-finite.
std::optional<pb::Severity> SeverityOf(Role role, const Operand& operand,
                                       const Birth& birth, bool accumulates) {
  if (operand.replaced && operand.replaced->dirty()) return std::nullopt;
  const Value& value = *operand.value;
  const Census& census = value.census;
  const bool throughout = census.nan + census.pos_inf + census.neg_inf >=
                          static_cast<uint64_t>(value.region.elements());
  if (role.type != pb::Damage::BUFFER || throughout) return pb::INCIDENT;
  if (value.is_mask()) return std::nullopt;
  // A running statistic never recovers, but a table is filled anew, and may
  // well hold log(0) or 0 / 0 where it is never used.
  if (accumulates) return pb::INCIDENT;
  if (census.nan == 0 && birth.context.own.op != nullptr &&
      birth.context.own.op->has_poles)
    return std::nullopt;
  return pb::WARNING;
}

bool ReadsWhatItWrites(const Op& op, const Operand& output) {
  return std::any_of(op.inputs.begin(), op.inputs.end(),
                     [&](const Operand& input) {
                       return input.value && input.storage == output.storage;
                     });
}

}  // namespace

DamageDetector::DamageDetector(const pb::Options& options,
                               StorageTable* storages, const ScanQueue* scans,
                               FindingBuilder* findings,
                               MagnitudeHistory* history)
    : stop_at_first_(options.stop_at_first()),
      fp16_range_(options.fp16_range()),
      save_every_op_(options.save_every_op()),
      whole_step_(options.whole_step()),
      storages_(storages),
      scans_(scans),
      findings_(findings),
      history_(history),
      birth_ops_(findings->slice_bytes(),
                 [this](const BirthOps& ops) { OnHarmless(ops); }),
      tracker_(&birth_ops_) {
  findings_->add_ignored = [this](pb::Finding* finding) {
    AddIgnored(finding);
  };
}

void DamageDetector::OnSettled(const Shared<Op>& op) {
  birth_ops_.NoteSettled(*op);
  tracker_.Follow(op);
  nan_outputs_.Follow(*op);
  if (auto found = gradients_.Follow(*op)) SaveOrDefer(*std::move(found));
  if (auto found = escapes_.Follow(*op)) SaveOrDefer(*std::move(found));
  if (op->check.gradient) {
    OnGradients(*op);
  } else if (op->rewritten) {
    OnRewritten(*op);
  } else if (op->kind() == nullptr) {
    OnCheck(*op);
  } else {
    for (size_t i = 0; i < op->outputs.size(); ++i) {
      if (op->outputs[i].value->chains()) OnNonFiniteOutput(op, i);
      if (fp16_range_) WarnOfRange(op, i);
    }
    if (save_every_op_ && !op->outputs.empty() && !op->gives_sparse) {
      findings_->Save(findings_->Prepare({.severity = pb::WARNING,
                                          .kind = pb::KIND_UNSPECIFIED,
                                          .end = {.last = op}}));
    }
    if (op->sends) OnSend(*op);
    if (op->sampled) history_->Add(*op);
  }
  if (op->context.step > step_ ||
      ++ops_since_review_ >= kMaxOpsBetweenReviews) {
    step_ = op->context.step;
    Review();
  }
}

void DamageDetector::OnCheck(const Op& check) {
  if (check.check.type == pb::Damage::LOSS) {
    saw_backward_ = true;
    for (Report& report : nan_outputs_.Take(/*is_damage=*/false))
      findings_->Save(std::move(report));
  }
  if (check.check.type == pb::Damage::ESCAPE) return;
  for (const Operand& input : check.inputs) {
    if (!input.value || !input.value->chains()) continue;
    FindingRequest found{
        .chain = WorstOf(input),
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
        nan_outputs_.Add(input,
                         SiteTable::Get().SiteKey(found.chain->birth->context),
                         [&] { return findings_->Prepare(std::move(found)); });
        break;
      default:
        if (!IsReal(found.chain) || birth.entry != ValueSource::kComputed)
          break;
        if (const auto severity =
                SeverityOf(check.check, input, birth, /*accumulates=*/false)) {
          found.severity = *severity;
          SaveOrDefer(std::move(found));
        }
    }
  }
}

void DamageDetector::OnGradients(const Op& check) {
  spoilt_gradient_ = {};
  for (const Operand& input : check.inputs) {
    const Chain chain = WorstOf(input);
    if (!chain) continue;
    if (check.check.type == pb::Damage::NONE) {
      spoilt_gradient_ = {chain, input.value};
      return;
    }
    Save({.chain = chain,
          .damage = DamageAt(check.context, input.role, *input.value),
          .end = {.damaged = input.value}});
  }
}

void DamageDetector::OnRewritten(const Op& check) {
  const ValueOnChain gradient = std::exchange(spoilt_gradient_, {});
  for (const Operand& input : check.inputs) {
    if (!gradient.chain || !WorstOf(input) ||
        (input.replaced && input.replaced->dirty()))
      continue;
    // No op shows it, so the chain is carried over by hand.
    for (Chain& chain : input.value->taint->chains) {
      if (chain) chain = gradient.chain;
    }
    Save({.chain = gradient.chain,
          .damage =
              DamageAt(check.context, {pb::Damage::PARAMETER, input.role.name},
                       *input.value),
          .end = {.damaged = gradient.value}});
  }
}

void DamageDetector::BeforeParameterWrite(const Op& op) {
  if (op.kind()->discards) return;
  for (const Operand& target : op.inputs) {
    if (target.role.type != pb::Damage::PARAMETER) continue;
    for (const Operand* input :
         JoinedOperands(op, op.inputs, op.PositionOf(target))) {
      const Chain chain = WorstOf(*input);
      // One that divides by an infinity has a finite result.
      if (!IsReal(chain) || input == &target || WorstOf(target) ||
          (input->value->census.nan == 0 && !input->passed_on)) {
        continue;
      }
      const Role role{pb::Damage::PARAMETER, target.role.name, true};
      return Save({.chain = chain,
                   .damage = DamageAt(op.context, role, *input->value),
                   .end = {.damaged = input->value}});
    }
  }
}

void DamageDetector::OnNonFiniteOutput(const Shared<Op>& op, size_t index) {
  const Operand& output = op->outputs[index];
  const Chain chain = WorstOf(output);
  const Birth& birth = *chain->birth;
  // Loading a checkpoint that holds a NaN does no harm until the NaN is used.
  const bool loaded = birth.entry != ValueSource::kComputed &&
                      op->kind()->copies && op->context.phase != pb::OPTIMIZER;
  // A mask may be kept in a buffer, but no constant belongs in an update,
  // unless the optimizer writes an infinity there itself.
  const bool unwanted =
      IsReal(chain) || (op->context.phase == pb::OPTIMIZER &&
                        (op->constants.clean() || op->constants.nan > 0));
  std::optional<pb::Severity> severity;
  if (output.in_place && output.value->is_float &&
      output.role.type != pb::Damage::NONE && unwanted && !loaded) {
    severity =
        SeverityOf(output.role, output, birth, ReadsWhatItWrites(*op, output));
  }
  if (!severity && !stop_at_first_) return;
  SaveOrDefer({.severity = stop_at_first_ ? pb::INCIDENT : *severity,
               .chain = chain,
               .damage = DamageAt(op->context, severity ? output.role : Role(),
                                  *output.value),
               .end = {.damaged = output.value}});
}

void DamageDetector::WarnOfRange(const Shared<Op>& op, size_t index) {
  const auto beyond = [](const Operand& operand) {
    return operand.value && operand.value->census.max_abs > kFloat16Largest;
  };
  const Operand& output = op->outputs[index];
  // Only the first op to exceed the range is named, and none of GradScaler's.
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

void DamageDetector::OnSend(const Op& op) {
  for (const Operand& input : op.inputs) {
    const Chain chain = WorstOf(input);
    if (!IsReal(chain) || (chain->birth->scaled && tracker_.scaler_in_use()) ||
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

void DamageDetector::SaveOrDefer(FindingRequest found) {
  if (found.severity != pb::WARNING) return Save(std::move(found));
  found.chain->birth->damaging = true;
  const uint64_t serial = found.chain->birth->serial;
  if (deferred_.size() < kMaxDeferred)
    deferred_.try_emplace(serial, std::move(found));
}

void DamageDetector::SaveDeferred() {
  for (auto& [serial, found] : std::exchange(deferred_, {})) {
    const uint64_t site = SiteTable::Get().SiteKey(found.chain->birth->context);
    if (!nan_outputs_.TakeOverRead(site) &&
        found.damage.step() > findings_->last_incident_step() &&
        !findings_->HasIncidentAt(site)) {
      Save(std::move(found));
    }
  }
}

// Finds the births that no live tensor carries any more.
void DamageDetector::Review() {
  ops_since_review_ = 0;
  SaveDeferred();
  absl::flat_hash_set<const Birth*> live;
  const auto note = [&](const Value& value) {
    if (!value.taint) return;
    for (const Chain& chain : value.taint->chains) {
      if (chain) live.insert(chain->birth.get());
    }
  };
  if (!birth_ops_.empty()) {
    for (const Chain& chain : gradients_.chains()) {
      if (chain) live.insert(chain->birth.get());
    }
    if (const ValueOnChain* read = escapes_.just_read())
      live.insert(read->chain->birth.get());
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

void DamageDetector::OnHarmless(const BirthOps& ops) {
  const Birth& birth = *ops.birth;
  if (birth.scaled) return;
  if (harmless_.size() < kHarmlessSitesNamed && !harmless_.contains(ops.site)) {
    const pb::Site site = SiteTable::Get().SiteOf(birth.context);
    harmless_[ops.site] =
        absl::StrCat("harmless ", birth.infinite() ? "infinities" : "NaNs",
                     " from ", site.op(), " at ", Place(site.frame()));
  }
  // Op by op, a compiled graph rounds and overflows where its kernels do not.
  if (!ops.vanished_chain || birth.entry != ValueSource::kComputed ||
      birth.context.compiled_op != 0 ||
      findings_->CountRepeat(pb::WARNING, ops.site, birth.context.step)) {
    return;
  }
  // Only an overflow deserves a warning, and telling it from a pole such as
  // log(0) takes a rerun. So a site is rerun the 1st, 2nd, 4th... time only.
  const bool surely_overflow =
      birth.infinite() && !birth.context.own.op->has_poles;
  if (!std::has_single_bit(++vanishings_[ops.site]) && !surely_overflow) {
    return;
  }
  BirthKind diagnosis = KindOf(birth);
  if (diagnosis.kind != pb::KIND_OVERFLOW) return;
  const OutputRef& end = ops.vanished_at;
  findings_->Save(findings_->Prepare(
      {.severity = pb::WARNING,
       .chain = ops.vanished_chain,
       .diagnosis = std::move(diagnosis),
       .damage = DamageAt(end.op->context, {pb::Damage::VANISHED},
                          *end.operand().value),
       .end = {.last = end.op, .last_output = end.output}}));
}

void DamageDetector::CloseBirths() {
  for (FindingRequest& found : gradients_.Flush())
    SaveOrDefer(std::move(found));
  SaveDeferred();
  escapes_ = {};
  birth_ops_.Review({});
}

void DamageDetector::Finish() {
  std::erase_if(deferred_, [&](const auto& entry) {
    return nan_outputs_.TakeOverRead(
        SiteTable::Get().SiteKey(entry.second.chain->birth->context));
  });
  if (std::vector<Report> reports = nan_outputs_.Take(/*is_damage=*/true);
      !findings_->saved_incident()) {
    for (Report& report : reports) findings_->Save(std::move(report));
  }
  saw_backward_ = false;
  CloseBirths();
  gradients_.ForgetLostRounds();
}

void DamageDetector::AddIgnored(pb::Finding* finding) const {
  if (const std::string probes = gradients_.DescribeProbes(); !probes.empty()) {
    finding->add_ignored(probes);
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
