#include "tracer/tape/taint.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace nanhound {
namespace {

constexpr int kFirstHops = 4;
constexpr int kMaxHops = 16;

bool SameClasses(const Hop& a, const Hop& b) {
  return a.integer == b.integer && (a.census.nan > 0) == (b.census.nan > 0);
}

// Lower is more to blame. While a scaler's probing overflows, it alone is
// reason enough for the gradients to be non-finite.
std::tuple<int, bool, bool> Standing(const Birth& birth) {
  return {-static_cast<int>(birth.strength), !birth.scaled, birth.habitual};
}

// The chain that accounts for NaN in an output, if one does.
Chain CauseOfNan(const Taint& inputs) {
  const Chain& nan = inputs.chains[kNan];
  const Chain& infinite = Worse(inputs.chains[kPosInf], inputs.chains[kNegInf]);
  if (!IsReal(infinite)) return nan;
  // An infinity may or may not have turned into NaN, while a NaN surely passed.
  return nan && Standing(*nan->birth) <= Standing(*infinite->birth) ? nan
                                                                    : infinite;
}

}  // namespace

void Taint::Merge(const Taint& other) {
  for (int of = 0; of < kClassCount; ++of) {
    chains[of] = Worse(chains[of], other.chains[of]);
  }
}

Chain Taint::Worst() const {
  Chain worst;
  for (const Chain& chain : chains) worst = Worse(worst, chain);
  return worst;
}

bool Taint::Carries(const Birth* birth) const {
  return std::any_of(chains.begin(), chains.end(), [&](const Chain& chain) {
    return chain && chain->birth.get() == birth;
  });
}

bool Holds(const Census& census, NonFiniteClass of) {
  return (of == kNan && census.nan > 0) ||
         (of == kPosInf && census.pos_inf > 0) ||
         (of == kNegInf && census.neg_inf > 0);
}

const Chain& Worse(const Chain& a, const Chain& b) {
  if (!a || !b) return a ? a : b;
  const auto rank = [](const Birth& birth) {
    return std::pair(Standing(birth), birth.serial);
  };
  return rank(*b->birth) < rank(*a->birth) ? b : a;
}

Chain Begin(std::shared_ptr<Birth> birth, const Hop& hop) {
  return std::make_shared<Link>(Link{
      .birth = std::move(birth), .hop = hop, .always_promoted = hop.promoted});
}

Chain Extend(const Chain& chain, const Hop& hop) {
  Link link{.birth = chain->birth,
            .parent = chain->lasting ? chain : chain->parent,
            .hop = hop,
            .left_out = chain->lasting ? 0 : chain->left_out + 1,
            .always_promoted = chain->always_promoted && hop.promoted};
  link.depth = link.parent->depth + 1;
  link.lasting = link.depth < kFirstHops ||
                 (link.depth < kMaxHops && !SameClasses(chain->hop, hop));
  return std::make_shared<Link>(std::move(link));
}

Taint Propagate(const Taint& inputs, const OpFacts& op, const Hop& hop,
                NewBirth new_birth) {
  // All classes born here with one strength share a birth.
  std::array<Chain, 3> by_strength;
  const auto born_here = [&](Strength strength, NonFiniteClass of,
                             const Chain& from) {
    Chain& chain = by_strength[static_cast<int>(strength)];
    if (!chain) chain = Begin(new_birth(strength, of, from), hop);
    return chain;
  };

  // A kernel that clamps with min and max turns a NaN into an infinity.
  const bool nan_became_infinite = hop.census.nan == 0 &&
                                   IsReal(inputs.chains[kNan]) &&
                                   !inputs.chains[kNan]->birth->habitual;
  Taint taint;
  for (const NonFiniteClass of : {kPosInf, kNegInf}) {
    if (!Holds(hop.census, of)) continue;
    const NonFiniteClass other = of == kPosInf ? kNegInf : kPosInf;
    Chain flipped = inputs.chains[other];
    if (op.adds && (!IsReal(flipped) || flipped->birth->habitual)) {
      flipped = nullptr;
    }
    const Chain& same = inputs.chains[of];
    if (same) {
      taint.chains[of] = Extend(same, hop);
    } else if (Holds(op.constants, of) ||
               (!op.adds && Holds(op.constants, other))) {
      taint.chains[of] = born_here(Strength::kConstant, of, nullptr);
    } else if (!flipped && nan_became_infinite) {
      taint.chains[of] = Extend(inputs.chains[kNan], hop);
    } else if (!flipped) {
      taint.chains[of] = born_here(Strength::kReal, of, nullptr);
    } else if (flipped->birth->strength == Strength::kConstant) {
      taint.chains[of] = born_here(Strength::kFlipped, of, flipped);
    } else {
      taint.chains[of] = Extend(flipped, hop);
    }
  }
  if (Holds(hop.census, kNan)) {
    if (const Chain cause = CauseOfNan(inputs)) {
      taint.chains[kNan] = Extend(cause, hop);
    } else if (Holds(op.constants, kNan)) {
      taint.chains[kNan] = born_here(Strength::kConstant, kNan, nullptr);
    } else {
      if (op.has_poles) by_strength = {};
      taint.chains[kNan] =
          born_here(Strength::kReal, kNan,
                    Worse(inputs.chains[kPosInf], inputs.chains[kNegInf]));
    }
  }
  return taint;
}

}  // namespace nanhound
