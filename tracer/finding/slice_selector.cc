#include "tracer/finding/slice_selector.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "proto/base/text.h"
#include "tracer/finding/failure_facts.h"
#include "tracer/site/site_table.h"

namespace nanhound {
namespace {

constexpr size_t kMaxSliceOps = 2500;
// Replay has to hold what the ops write, too.
constexpr int64_t kWrittenPerSavedByte = 4;
// The rest of the budget is kept for the origin's ancestors.
constexpr double kChainShare = 0.6;

// An op, or one position of its parallel lists.
struct Part {
  Shared<Op> op;
  int position = -1;
};
using Parts = std::map<std::pair<uint64_t, int>, Part>;

void Insert(Part part, Parts* parts) {
  parts->try_emplace({part.op->sequence, part.position}, part);
}

Part PartOf(const OutputRef& ref) {
  return {ref.op, ref.op->PositionOf(ref.operand())};
}

std::string Describe(const Op& op) {
  const pb::Site site = SiteTable::Get().SiteOf(op.context);
  return absl::StrCat(site.op(), " at ", Place(site.frame()));
}

bool FailedOnIntegers(const Op& op) {
  return !op.error.empty() &&
         (BadGuardOf(op) != nullptr ||
          std::none_of(op.inputs.begin(), op.inputs.end(), [](const auto& in) {
            return c10::isFloatingType(in.dtype);
          }));
}

class Chooser {
 public:
  explicit Chooser(const SliceRequest& request)
      : request_(request),
        failed_on_integers_(FailedOnIntegers(*request.origin)) {}

  SliceChoice Choose() && {
    const Part origin{request_.origin, request_.position};
    Add(origin, /*on_chain=*/true);
    Parts chain;
    if (request_.birth != nullptr) chain = AddChain();
    Parts seeds;
    Insert(origin, &seeds);
    AddAncestors(seeds, /*of_origin=*/true);
    AddAncestors(chain, /*of_origin=*/false);
    return std::move(choice_);
  }

 private:
  bool Carries(const Value& value) const {
    return value.taint && value.taint->Carries(request_.birth);
  }

  // The ops from the origin to the damage. False if some are gone.
  bool TraceChainBack(Parts* chain) {
    std::vector<const Value*> pending;
    absl::flat_hash_set<const Value*> seen;
    const auto follow = [&](const Value& value) {
      ForEachWrite(value, [&](const Value& write) {
        if (Carries(write) && seen.insert(&write).second) {
          pending.push_back(&write);
        }
      });
    };
    const auto follow_inputs = [&](const Part& part) {
      for (const Operand& input : part.op->inputs) {
        if (input.value && Carries(*input.value) &&
            part.op->Joins(input, part.position)) {
          follow(*input.value);
        }
      }
    };
    bool reached_origin = request_.last == request_.origin;
    if (request_.last) {
      const Part last = request_.last_output
                            ? PartOf({request_.last, *request_.last_output})
                            : Part{request_.last};
      Insert(last, chain);
      follow_inputs(last);
      if (request_.last_output) {
        choice_.sink = OutputRef{request_.last, *request_.last_output};
      }
    } else if (request_.damaged) {
      follow(*request_.damaged);
    }
    while (!pending.empty()) {
      const Value& value = *pending.back();
      pending.pop_back();
      const OutputRef ref{value.producer.lock(), value.output};
      if (!ref.op) return false;
      if (!request_.last && !choice_.sink) choice_.sink = ref;
      reached_origin |= ref.op == request_.origin;
      Insert(PartOf(ref), chain);
      follow_inputs(PartOf(ref));
    }
    return reached_origin;
  }

  Parts AddChain() {
    Parts wanted;
    bool whole = TraceChainBack(&wanted);
    if (!whole) {
      wanted.clear();
      if (const auto evidence = request_.birth->evidence.lock()) {
        for (const OutputRef& ref : evidence->descendants) {
          Insert(PartOf(ref), &wanted);
        }
      }
    }
    Parts added;
    Part end{request_.origin, request_.position};
    for (const auto& [key, part] : wanted) {
      if (!Has(part) && !Fits(part, kChainShare)) {
        whole = false;
        break;
      }
      Add(part, /*on_chain=*/true);
      Insert(part, &added);
      end = part;
    }
    if (whole) return added;

    choice_.chain_cut = true;
    choice_.cuts.push_back(absl::StrCat("The slice ends after ",
                                        Describe(*end.op),
                                        ", before the damage, so what later "
                                        "ops do with the value is unknown."));
    choice_.sink.reset();
    for (size_t i = 0; i < end.op->outputs.size() && !choice_.sink; ++i) {
      const Operand& output = end.op->outputs[i];
      if (Carries(*output.value) && end.op->Joins(output, end.position)) {
        choice_.sink = OutputRef{end.op, i};
      }
    }
    return added;
  }

  void AddAncestors(const Parts& seeds, bool of_origin) {
    Parts frontier;
    const auto add_producers = [&](const Part& part) {
      for (const Operand& input : part.op->inputs) {
        if (!input.value || !IsWorthFollowing(*input.value) ||
            !part.op->Joins(input, part.position)) {
          continue;
        }
        ForEachWrite(*input.value, [&](const Value& write) {
          if (write.step < request_.origin->context.step ||
              choice_.Computes(write)) {
            return;
          }
          const OutputRef ref{write.producer.lock(), write.output};
          if (ref.op && IsWorthComputing(*ref.op)) {
            Insert(PartOf(ref), &frontier);
          } else if (!ref.op && input.role.type == pb::Damage::NONE &&
                     (of_origin || IsRealFault(write))) {
            NoteCut(*part.op, "the window no longer held what fed it");
          }
        });
      }
    };
    for (const auto& [key, part] : seeds) add_producers(part);
    while (!frontier.empty()) {
      const Part part = frontier.extract(std::prev(frontier.end())).mapped();
      if (Fits(part, 1)) {
        Add(part, /*on_chain=*/false);
        add_producers(part);
      } else if (of_origin || WritesRealFault(*part.op)) {
        NoteCut(*part.op, request_.budget < 0
                              ? "its tensors could not be kept"
                              : "it did not fit the --slice budget");
      }
    }
  }

  // Integers are replayed as recorded, lest shapes change with the precision;
  // unless the origin failed on them, and rounding may have made them so.
  bool IsWorthFollowing(const Value& value) const {
    return value.is_float || (value.from_float && failed_on_integers_);
  }

  // Drawn numbers are data, and an op on other ranks or on opaque tensors could
  // not be replayed.
  static bool IsWorthComputing(const Op& op) {
    return !op.partly_traced &&
           (!op.random || op.kind()->info.stem() == "native_dropout");
  }

  static bool IsRealFault(const Value& value) {
    return value.taint && IsReal(value.taint->Worst());
  }

  static bool WritesRealFault(const Op& op) {
    return std::any_of(
        op.outputs.begin(), op.outputs.end(),
        [](const Operand& output) { return IsRealFault(*output.value); });
  }

  void NoteCut(const Op& op, const char* why) {
    if (std::exchange(choice_.ancestors_cut, true)) return;
    choice_.cuts.push_back(
        absl::StrCat("The slice is cut at ", Describe(op), ": ", why,
                     ". Precision that was lost before there is unknown."));
  }

  bool Has(const Part& part) const {
    const auto member = choice_.members.find(part.op->sequence);
    if (member == choice_.members.end()) return false;
    const std::vector<int>& positions = member->second.positions;
    return positions.empty() ||
           std::binary_search(positions.begin(), positions.end(),
                              part.position);
  }

  bool NeedsLoad(const Part& part, const Operand& input) const {
    return input.value && part.op->Joins(input, part.position) &&
           !loads_.contains(input.value.get()) &&
           !(input.value->entry == ValueSource::kComputed &&
             choice_.Computes(*input.value));
  }

  bool Fits(const Part& part, double share) const {
    int64_t saved = saved_;
    int64_t written = written_;
    for (const Operand& input : part.op->inputs) {
      if (NeedsLoad(part, input)) saved += input.bytes();
    }
    for (const Operand& output : part.op->outputs) {
      if (!part.op->Joins(output, part.position)) continue;
      written += output.bytes();
      if (part.op->random || !loads_.contains(output.value.get())) continue;
      saved -= output.bytes();
    }
    return choice_.members.size() < kMaxSliceOps * share &&
           saved <= request_.budget * share &&
           written <= request_.budget * share * kWrittenPerSavedByte;
  }

  void Add(const Part& part, bool on_chain) {
    if (Has(part)) return;
    for (const Operand& input : part.op->inputs) {
      if (!NeedsLoad(part, input)) continue;
      loads_.insert(input.value.get());
      saved_ += input.bytes();
    }
    for (const Operand& output : part.op->outputs) {
      if (!part.op->Joins(output, part.position)) continue;
      written_ += output.bytes();
      if (part.op->random) saved_ += output.bytes();
      if (loads_.erase(output.value.get()) > 0) saved_ -= output.bytes();
    }
    SliceChoice::Member& member = choice_.members[part.op->sequence];
    member.op = part.op;
    member.on_chain |= on_chain;
    std::vector<int>& positions = member.positions;
    if (part.position < 0) {
      positions.clear();
    } else {
      positions.insert(
          std::upper_bound(positions.begin(), positions.end(), part.position),
          part.position);
    }
  }

  const SliceRequest& request_;
  const bool failed_on_integers_;
  SliceChoice choice_;
  absl::flat_hash_set<const Value*> loads_;
  int64_t saved_ = 0;
  int64_t written_ = 0;
};

}  // namespace

bool SliceChoice::Computes(const Value& write) const {
  const Shared<Op> op = write.producer.lock();
  const auto member = op ? members.find(op->sequence) : members.end();
  if (member == members.end()) return false;
  const std::vector<int>& positions = member->second.positions;
  const int position = op->PositionOf(op->outputs[write.output]);
  return positions.empty() || position < 0 ||
         std::binary_search(positions.begin(), positions.end(), position);
}

SliceChoice ChooseSlice(const SliceRequest& request) {
  return Chooser(request).Choose();
}

}  // namespace nanhound
