#include "tracer/provenance/taint_tracker.h"

#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "tests/tracer/tape_fixture.h"

namespace nanhound {
namespace {

class TaintTrackerTest : public TapeTest {
 protected:
  // The birth that is most to blame for the op's result; null if it is clean.
  const Birth* BirthBehind(const Shared<Op>& op) {
    window_.Drain();
    const Taint* taint = op->outputs[0].value->chains();
    return taint != nullptr ? taint->Worst()->birth.get() : nullptr;
  }
};

TEST_F(TaintTrackerTest, FollowsAPoleThroughOpsThatWereNotScannedAtFirst) {
  const Shared<Op> log = Record("aten::log", "", {at::zeros({4})});
  Record("aten::neg", "", {result()});
  const Birth* birth = BirthBehind(Record("aten::sum", "", {result(), {}}));
  ASSERT_NE(birth, nullptr);
  EXPECT_EQ(birth->op.lock(), log);
  EXPECT_EQ(birth->born, kNegInf);
}

TEST_F(TaintTrackerTest, AChainEndsAtAFiniteResult) {
  const Shared<Op> log = Record("aten::log", "", {at::zeros({4})});
  EXPECT_EQ(BirthBehind(Record("aten::exp", "", {result()})), nullptr);
  EXPECT_NE(BirthBehind(log), nullptr);
}

TEST_F(TaintTrackerTest, DataThatNoOpWroteIsBlamedAsAnInput) {
  const Birth* birth =
      BirthBehind(Record("aten::neg", "", {at::full({4}, NAN)}));
  ASSERT_NE(birth, nullptr);
  EXPECT_EQ(birth->entry, ValueSource::kUnseen);
}

TEST_F(TaintTrackerTest, ABadRowKeepsItsOriginUnderThousandsOfLaterWrites) {
  for (const int dim : {0, 1}) {
    const at::Tensor buffer =
        dim == 0 ? at::zeros({3000, 3}) : at::zeros({3, 3000});
    Shared<Op> origin;
    for (int t = 0; t < 3000; ++t) {
      const Shared<Op> log =
          Record("aten::log", "", {at::full({3}, t == 5 ? -1.0F : 1.0F)});
      if (t == 5) origin = log;
      Record("aten::copy_", "", {buffer.select(dim, t), result(), false});
    }
    const Birth* birth = BirthBehind(Record("aten::sum", "", {buffer, {}}));
    ASSERT_NE(birth, nullptr);
    EXPECT_EQ(birth->op.lock(), origin);
  }
}

TEST_F(TaintTrackerTest, AnOverwrittenRowTakesNoBlameForALaterOne) {
  const at::Tensor buffer = at::zeros({4, 8});
  const auto write_log_of = [&](float x, int column) {
    Shared<Op> log = Record("aten::log", "", {at::full({4}, x)});
    Record("aten::copy_", "", {buffer.select(1, column), result(), false});
    return log;
  };
  write_log_of(-1, 2);
  write_log_of(1, 2);
  const Shared<Op> origin = write_log_of(-1, 3);
  const Birth* birth = BirthBehind(Record("aten::sum", "", {buffer, {}}));
  ASSERT_NE(birth, nullptr);
  EXPECT_EQ(birth->op.lock(), origin);
}

}  // namespace
}  // namespace nanhound
