#include "tracer/finding/slice_filler.h"

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "proto/names.h"
#include "tracer/finding/batch_cut.h"
#include "tracer/finding/slice_cost.h"
#include "tracer/finding/table_rows.h"
#include "tracer/provenance/step_ops.h"
#include "tracer/record/assert_guards.h"
#include "tracer/site/site_table.h"
#include "tracer/tape/restore.h"

namespace nanhound {
namespace {

constexpr double kMaxSliceOps = 2500;
// A replay takes time and memory for what the ops write, too.
constexpr double kWrittenPerSavedByte = 4;
// How much of the room that the origin leaves the chain may take before the
// origin's ancestors have their turn. One that cannot reach the damage anyway
// gets less: its first ops are all that a cure can be tried on.
constexpr double kShareOfWholeChain = 0.85;
constexpr double kShareOfCutChain = 0.25;
// Of ancestors in a row whose outputs are no longer held.
constexpr int kLongestRecomputation = 8;

// Why an op is not in the slice.
enum class Refusal {
  kNone,
  kBudget,
  kOpCount,
  kNeedsWholeBatch,
  kNotHeld,
  kTriton,
  kSparse
};

const char* Explain(Refusal refusal, const SliceRequest& request) {
  if (request.origin_only) return "its tensors could not be kept";
  switch (refusal) {
    case Refusal::kBudget:
      return "it did not fit the --slice budget";
    case Refusal::kOpCount:
      return "the slice has as many ops as it can hold";
    case Refusal::kNeedsWholeBatch:
      return "it needs more of the batch than fits the --slice budget";
    case Refusal::kSparse:
      return "replay cannot run an op on sparse tensors";
    case Refusal::kTriton:
      return "replay cannot launch a Triton kernel";
    default:
      return "the window no longer held what fed it";
  }
}

std::string Describe(const Op& op) {
  const pb::Site site = SiteTable::Get().SiteOf(op.context);
  return absl::StrCat(site.op(), site.module().empty() ? "" : " in ",
                      site.module(), " at ", Place(site.source()));
}

bool FailedOnIntegers(const Op& op) {
  return !op.error.empty() &&
         (BadGuardOf(op) != nullptr ||
          absl::c_none_of(op.inputs, [](const Operand& input) {
            return c10::isFloatingType(input.dtype);
          }));
}

bool IsRealFault(const Value& value) {
  return value.taint && IsReal(value.taint->Worst());
}

// Memory that is only borrowed, such as a mapped file, may be gone at any time.
bool IsHeld(const Operand& input) {
  return input.version && (!input.borrowed || Restore(input).ok());
}

}  // namespace

// One way to fill the slice. It is copied to try ops that only join together.
class SliceFiller::Attempt {
 public:
  Attempt(SliceFiller* filler, const LabelRanges& ranges)
      : filler_(filler), next_on_chain_(filler->chain_.ops.begin()) {
    const OpPosition origin{request().origin, request().position};
    Add(origin, CandidateFor(origin, ranges, /*on_chain=*/true));
    own_ = cost_.bytes();
    choice_.origin_fits = own_.saved <= request().budget;
    choice_.over_budget = !choice_.origin_fits;
    on_chain_ = {origin};
  }

  // Adds the next ops of the chain. True once it has them all.
  bool ExtendChain(double share) {
    for (; next_on_chain_ != filler_->chain_.ops.end(); ++next_on_chain_) {
      const OpPosition& at = next_on_chain_->second;
      if (choice_.Has(*at.op, at.position)) continue;
      chain_refusal_ = Join(at, /*on_chain=*/true, share);
      if (chain_refusal_ != Refusal::kNone) return false;
      on_chain_.push_back(at);
    }
    return true;
  }

  SliceChoice Finish() && {
    AddAncestors({on_chain_.front()}, /*of_origin=*/true);
    const bool has_all = ExtendChain(1);
    if (has_all && filler_->chain_.whole) {
      choice_.sink = filler_->chain_.sink;
    } else {
      EndBeforeDamage(has_all);
    }
    AddAncestors(on_chain_, /*of_origin=*/false);
    choice_.over_budget |=
        request().whole_step && cost_.bytes().saved > request().budget;
    return std::move(choice_);
  }

 private:
  const SliceRequest& request() const { return filler_->request_; }

  Candidate CandidateFor(const OpPosition& at, LabelRanges ranges,
                         bool on_chain) const {
    const OpDims& dims = filler_->DimsOf(at);
    std::optional<int64_t> table_bytes =
        BytesOfRowsRead(dims, ranges, request().budget);
    if (table_bytes && (request().origin_only ||
                        choice_.ComputesAll(*dims.inputs()[0]->value))) {
      table_bytes.reset();
    }
    return {*at.op,
            dims,
            std::move(ranges),
            on_chain,
            at.op == request().origin,
            table_bytes};
  }

  void Add(const OpPosition& at, const Candidate& candidate) {
    SliceChoice::Member& member = choice_.members[at.op->sequence];
    member.op = at.op;
    member.on_chain |= candidate.on_chain;
    if (at.position >= 0) member.positions.insert(at.position);
    if (candidate.table_bytes)
      choice_.tables.insert(candidate.dims.inputs()[0]);
    cut_.Add(candidate.dims, candidate.ranges, &choice_);
    cost_.Add(candidate, choice_);
  }

  Refusal CheckRoom(const SliceCost::Bytes& bytes, double share) const {
    const double budget = static_cast<double>(request().budget);
    if (request().origin_only ||
        bytes.saved - own_.saved > (budget - own_.saved) * share ||
        bytes.written - own_.written > budget * share * kWrittenPerSavedByte) {
      return Refusal::kBudget;
    }
    return choice_.members.size() < kMaxSliceOps * share ? Refusal::kNone
                                                         : Refusal::kOpCount;
  }

  // Adds the op if it can be. An input that is no longer held has to be
  // computed, so the op then joins together with its producers, or not at all.
  Refusal Join(const OpPosition& at, bool on_chain, double share,
               int depth = 0) {
    if (at.op->kind()->is_triton) return Refusal::kTriton;
    if (at.op->has_sparse) return Refusal::kSparse;
    const OpDims& dims = filler_->DimsOf(at);
    std::optional<LabelRanges> ranges = on_chain
                                            ? cut_.RangesAfter(dims, choice_)
                                            : cut_.RangesBefore(dims, choice_);
    if (!ranges) return Refusal::kNeedsWholeBatch;
    const Candidate candidate = CandidateFor(at, *std::move(ranges), on_chain);
    // Its producers will all join, and only then is its cost known.
    if (request().whole_step) {
      Add(at, candidate);
      return Refusal::kNone;
    }
    const Refusal no_room = CheckRoom(cost_.With(candidate, choice_), share);
    if (no_room != Refusal::kNone) return no_room;
    std::vector<const Value*> missing;
    for (const Operand* input : dims.inputs()) {
      if (input->value && !choice_.ComputesAll(*input->value) &&
          !IsHeld(*input)) {
        missing.push_back(input->value.get());
      }
    }
    if (missing.empty()) {
      Add(at, candidate);
      return Refusal::kNone;
    }
    if (depth == kLongestRecomputation) return Refusal::kNotHeld;
    for (const Value* value : missing) {
      if (value->entry != ValueSource::kComputed && !value->covered_by_writes) {
        return Refusal::kNotHeld;
      }
    }
    Attempt with = *this;
    with.Add(at, candidate);
    for (const Value* value : missing) {
      const Refusal refusal = with.JoinProducers(*value, share, depth + 1);
      if (refusal != Refusal::kNone) return refusal;
    }
    *this = std::move(with);
    return Refusal::kNone;
  }

  Refusal JoinProducers(const Value& value, double share, int depth) {
    Refusal refusal = Refusal::kNone;
    ForEachWrite(value, [&](const Value& write) {
      if (refusal != Refusal::kNone || choice_.Computes(write)) return;
      const OutputRef ref{write.producer.lock(), write.output};
      refusal =
          ref.op && CanReplay(*ref.op)
              ? Join(OpPosition::Of(ref), /*on_chain=*/false, share, depth)
              : Refusal::kNotHeld;
      if (refusal == Refusal::kNone) recomputed_.push_back(OpPosition::Of(ref));
    });
    return refusal;
  }

  void EndBeforeDamage(bool has_all_held) {
    const OpPosition& end = on_chain_.back();
    choice_.chain_cut = true;
    std::string why = "the ops after it were no longer held";
    if (!has_all_held) {
      choice_.over_budget |= chain_refusal_ == Refusal::kBudget;
      why = absl::StrCat("next came ", Describe(*next_on_chain_->second.op),
                         ", and ", Explain(chain_refusal_, request()));
    }
    const Shared<Value>& damaged = request().damaged;
    choice_.cuts.push_back(
        has_all_held && damaged && damaged->producer.lock() == end.op
            ? "The slice lacks some op between the origin and the damage, such "
              "as a collective."
            : absl::StrCat("The slice ends after ", Describe(*end.op),
                           ", before the damage: ", why,
                           ". What later ops do with the value is unknown."));
    for (const Operand* output : filler_->DimsOf(end).outputs()) {
      if (!Carries(*output, request().birth)) continue;
      choice_.sink = OutputRef{end.op, output->value->output};
      return;
    }
  }

  void AddAncestors(const std::vector<OpPosition>& seeds, bool of_origin) {
    OpPositions frontier;
    for (const OpPosition& at : seeds) AddProducers(at, of_origin, &frontier);
    while (!frontier.empty()) {
      const OpPosition at =
          frontier.extract(std::prev(frontier.end())).mapped();
      const OpDims& dims = filler_->DimsOf(at);
      if (choice_.Has(*at.op, at.position) || !cut_.IsRead(dims, choice_) ||
          CopiesFromLargeTable(*at.op, dims, request().budget)) {
        continue;
      }
      recomputed_.clear();
      const Refusal refusal = Join(at, /*on_chain=*/false, 1);
      if (refusal == Refusal::kNone) {
        AddProducers(at, of_origin, &frontier);
        for (const OpPosition& producer : recomputed_) {
          AddProducers(producer, of_origin, &frontier);
        }
      } else if (!makes_weights_.contains(at.op.get()) &&
                 (of_origin ||
                  absl::c_any_of(dims.outputs(), [](const Operand* output) {
                    return IsRealFault(*output->value);
                  }))) {
        NoteCut(*at.op, refusal);
      }
    }
  }

  void AddProducers(const OpPosition& at, bool of_origin,
                    OpPositions* frontier) {
    for (const Operand* input : filler_->DimsOf(at).inputs()) {
      if (!input->value || !IsWorthFollowing(*input->value)) continue;
      ForEachWrite(*input->value, [&](const Value& write) {
        if (write.step < request().origin->context.step ||
            choice_.Computes(write)) {
          return;
        }
        const OutputRef ref{write.producer.lock(), write.output};
        if (ref.op && CanReplay(*ref.op)) {
          const OpPosition producer = OpPosition::Of(ref);
          frontier->try_emplace(producer.key(), producer);
          if (input->role.type != pb::Damage::NONE &&
              ref.op->context.phase != pb::OPTIMIZER) {
            makes_weights_.insert(ref.op.get());
          }
        } else if (!ref.op && input->role.type == pb::Damage::NONE &&
                   (of_origin || IsRealFault(write))) {
          NoteCut(*at.op, Refusal::kNotHeld);
        }
      });
    }
  }

  // Integers are replayed as recorded, so that shapes do not change with the
  // precision; unless the origin failed on them, and rounding may be the cause.
  bool IsWorthFollowing(const Value& value) const {
    return value.is_float ||
           (value.from_float && FailedOnIntegers(*request().origin));
  }

  void NoteCut(const Op& op, Refusal refusal) {
    choice_.over_budget |= refusal == Refusal::kBudget;
    if (std::exchange(choice_.ancestors_cut, true)) return;
    choice_.cuts.push_back(absl::StrCat(
        "The slice is cut at ", Describe(op), ": ", Explain(refusal, request()),
        ". Precision that was lost before there is unknown."));
  }

  SliceFiller* filler_;
  SliceChoice choice_;
  BatchCut cut_;
  SliceCost cost_;
  SliceCost::Bytes own_;              // Of the origin.
  std::vector<OpPosition> on_chain_;  // The origin first.
  OpPositions::const_iterator next_on_chain_;
  Refusal chain_refusal_ = Refusal::kNone;
  // Ops such as those of model.half(). A step begins with its weights as they
  // are, so a slice that lacks these is not cut.
  absl::flat_hash_set<const Op*> makes_weights_;
  std::vector<OpPosition> recomputed_;  // That joined with the latest ancestor.
};

SliceFiller::SliceFiller(const SliceRequest& request)
    : request_(request), chain_(FindChainOps(request)) {}

SliceChoice SliceFiller::Fill(const LabelRanges& ranges) {
  if (chain_.whole) {
    Attempt attempt(this, ranges);
    if (attempt.ExtendChain(kShareOfWholeChain)) {
      return std::move(attempt).Finish();
    }
  }
  Attempt attempt(this, ranges);
  attempt.ExtendChain(kShareOfCutChain);
  return std::move(attempt).Finish();
}

const OpDims& SliceFiller::DimsOf(const OpPosition& at) {
  return dims_.try_emplace(at.key(), *at.op, at.position).first->second;
}

}  // namespace nanhound
