#include "tracer/tape/taint.h"

#include <gtest/gtest.h>

#include <memory>
#include <vector>

namespace nanhound {
namespace {

constexpr Census kHasNan{.nan = 1};
constexpr Census kHasPosInf{.pos_inf = 1};
constexpr Census kHasNegInf{.neg_inf = 1};

class ProvenanceTest : public testing::Test {
 protected:
  Taint Op(const Taint& inputs, Census output, OpFacts facts = {}) {
    return Propagate(
        inputs, facts, {.census = output},
        [&](Strength strength, NonFiniteClass born, const Chain&) {
          return births_.emplace_back(std::make_shared<Birth>(Birth{
              .serial = births_.size(), .strength = strength, .born = born}));
        });
  }
  Taint Mask() { return Op({}, kHasNegInf, {.constants = kHasNegInf}); }

  static Taint Both(Taint a, const Taint& b) {
    a.Merge(b);
    return a;
  }
  static Birth* Origin(const Taint& taint) {
    return taint.Worst()->birth.get();
  }

  std::vector<std::shared_ptr<Birth>> births_;
};

TEST_F(ProvenanceTest, ACleanOutputEndsTheChain) {
  EXPECT_EQ(Op(Op({}, kHasPosInf), {}).Worst(), nullptr);
}

TEST_F(ProvenanceTest, NanFromAnInfinityKeepsItsOrigin) {
  const Taint overflow = Op({}, kHasPosInf);
  EXPECT_EQ(Origin(Op(overflow, kHasNan)), Origin(overflow));
}

TEST_F(ProvenanceTest, NanDoesNotAccountForAnInfinity) {
  const Taint nan = Op({}, kHasNan);
  const Taint both = Op(nan, {.nan = 1, .pos_inf = 1});
  EXPECT_EQ(both.chains[kNan]->birth.get(), Origin(nan));
  EXPECT_NE(both.chains[kPosInf]->birth.get(), Origin(nan));
}

TEST_F(ProvenanceTest, ANanThatComesOutAsAnInfinityKeepsItsOrigin) {
  const Taint nan = Op({}, kHasNan);
  EXPECT_EQ(Origin(Op(nan, kHasNegInf)), Origin(nan));
}

TEST_F(ProvenanceTest, TheOpThatTurnsAMaskIntoNanIsTheOrigin) {
  const Taint mask = Mask();
  const Birth* origin = Origin(Op(mask, kHasNan));
  EXPECT_NE(origin, Origin(mask));
  EXPECT_EQ(origin->strength, Strength::kReal);
}

TEST_F(ProvenanceTest, AFlippedMaskIsNoOverflowUnlessTheOpOnlyAdds) {
  EXPECT_EQ(Origin(Op(Mask(), kHasPosInf))->strength, Strength::kFlipped);
  EXPECT_EQ(Origin(Op(Mask(), kHasPosInf, {.adds = true}))->strength,
            Strength::kReal);
}

TEST_F(ProvenanceTest, TheEarlierOfTwoBirthsIsBlamedUnlessItIsHabitual) {
  const Taint early = Op({}, kHasNan);
  const Taint late = Op({}, kHasNan);
  EXPECT_EQ(Origin(Both(late, early)), Origin(early));
  Origin(early)->habitual = true;
  EXPECT_EQ(Origin(Both(late, early)), Origin(late));
}

TEST_F(ProvenanceTest, ProbingExplainsNanBesideAnOlderHarmlessOne) {
  const Taint masked_rows = Op({}, kHasNan);
  const Taint probe = Op({}, kHasPosInf);
  Origin(probe)->scaled = true;
  EXPECT_EQ(Origin(Op(Both(masked_rows, probe), kHasNan)), Origin(probe));
}

TEST_F(ProvenanceTest, ALongChainKeepsFewLinksAndCountsTheRest) {
  Taint taint = Op({}, kHasPosInf);
  for (int i = 1; i < 100'000; ++i) {
    taint = Op(taint, i < 500 ? kHasPosInf : kHasNan);
  }
  uint64_t links = 0;
  uint64_t left_out = 0;
  for (const Link* link = taint.Worst().get(); link != nullptr;
       link = link->parent.get()) {
    ++links;
    left_out += link->left_out;
  }
  EXPECT_EQ(links, 6);  // The first four, the turn to NaN, and the last.
  EXPECT_EQ(links + left_out, 100'000);
}

}  // namespace
}  // namespace nanhound
