#include "tracer/tape/restore.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/zeros.h>

#include <cmath>
#include <random>
#include <utility>
#include <vector>

#include "tests/tracer/tape_fixture.h"

namespace nanhound {
namespace {

using RestoreTest = TapeTest;

bool RestoresTo(const Operand& operand, const at::Tensor& expected) {
  const absl::StatusOr<at::Tensor> found = Restore(operand);
  return found.ok() && found->equal(expected);
}

TEST_F(RestoreTest, UndoesAnyMixOfDenseStridedAndIndexedWrites) {
  std::mt19937 random(0);
  const at::Tensor buffer = at::rand({64, 64, 80});
  std::vector<std::pair<Shared<Op>, at::Tensor>> seen;
  for (int round = 0; round < 60; ++round) {
    at::Tensor part = buffer;
    for (int dim = 0; dim < 3; ++dim) {
      if (random() % 2 == 0) part = part.narrow(dim, random() % 6, 3);
    }
    const at::Tensor before = part.clone();
    const int dim = random() % 3;
    seen.emplace_back(
        round % 3 == 0
            ? Record("aten::index_fill_", "int_Scalar",
                     {part, dim, at::randint(-3, 3, {4}, at::kLong), round})
            : Record("aten::add_", "Tensor", {part, at::rand({1}), 1}),
        before);
  }
  for (const auto& [op, before] : seen) {
    EXPECT_TRUE(RestoresTo(op->inputs[0], before)) << op->sequence;
  }
}

TEST_F(RestoreTest, AWriteToAColumnCostsTheColumn) {
  const at::Tensor buffer = at::zeros({256, 500});
  Record("aten::zero_", "", {buffer});
  for (int column = 0; column < 500; ++column) {
    Record("aten::copy_", "",
           {buffer.select(1, column), at::ones({256}), false});
  }
  window_.Drain();
  EXPECT_LE(coverage_.copied_bytes, buffer.nbytes());
  EXPECT_EQ(coverage_.scanned_bytes, 2 * buffer.nbytes());
}

TEST_F(RestoreTest, AWriteThroughAnIndexCostsItsRows) {
  const at::Tensor table = at::zeros({4096, 128});
  Record("aten::zero_", "", {table});
  for (int round = 0; round < 100; ++round) {
    Record("aten::index_add_", "",
           {table, 0, at::arange(round, round + 4), at::ones({4, 128}), 1});
  }
  window_.Drain();
  EXPECT_EQ(coverage_.copied_bytes, 100 * 4 * 128 * 4);
  EXPECT_EQ(coverage_.scanned_bytes, table.nbytes() + coverage_.copied_bytes);
}

TEST_F(RestoreTest, ATableIsDirtyUntilItsBadRowIsOverwritten) {
  const at::Tensor table = at::zeros({4096, 128});
  Record("aten::zero_", "", {table});
  const auto fill = [&](int row, double value) {
    return Record("aten::index_fill_", "int_Scalar",
                  {table, 0, at::arange(row, row + 1), value});
  };
  const std::vector ops = {fill(1, 1), fill(2, NAN), fill(3, 1), fill(2, 1)};
  window_.Drain();
  std::vector<uint64_t> nans;
  nans.reserve(ops.size());
  for (const Shared<Op>& op : ops)
    nans.push_back(op->outputs[0].value->census.nan);
  EXPECT_EQ(nans, (std::vector<uint64_t>{0, 128, 128, 0}));
}

TEST_F(RestoreTest, AnOldOpKeepsABoundedNumberOfLaterUndos) {
  const at::Tensor stats = at::zeros({64, 2});
  const at::Tensor one = at::ones({2});
  const Shared<Op> old = Record("aten::neg", "", {stats.select(1, 0)});
  const auto held_after_more_writes = [&] {
    for (int i = 0; i < 20'000; ++i) {
      Record("aten::add_", "Tensor", {stats[i % 64], one, 1});
    }
    window_.Release();
    return ledgers_[0].extra_bytes();
  };
  const int64_t held = held_after_more_writes();
  EXPECT_EQ(held_after_more_writes(), held);
  EXPECT_TRUE(RestoresTo(old->inputs[0], at::zeros({64})));
}

class BorrowedTest : public TapeTest {
 protected:
  static constexpr int64_t kRows = 5 << 20;

  // It starts at an odd address.
  std::vector<char> memory_ = std::vector<char>(kRows * 4 + 1);
  at::Tensor weights_ = at::from_blob(
      memory_.data() + 1, {kRows}, [](void*) {}, at::kFloat);
};

TEST_F(BorrowedTest, IsReadBackWithNoCopyUntilItIsRefilledUnseen) {
  const Shared<Op> op = Record("aten::sum", "", {weights_, {}});
  EXPECT_EQ(coverage_.copied_bytes, 0);
  EXPECT_EQ(Restore(op->inputs[0])->const_data_ptr(), memory_.data() + 1);
  std::fill(memory_.begin(), memory_.end(), 1);
  EXPECT_FALSE(Restore(op->inputs[0]).ok());
}

TEST_F(BorrowedTest, IsNotKeptAlive) {
  const Shared<Op> op = Record("aten::sum", "", {weights_, {}});
  const auto storage = weights_.storage().getWeakStorageImpl();
  weights_.reset();
  EXPECT_TRUE(storage.expired());
  EXPECT_FALSE(Restore(op->inputs[0]).ok());
}

TEST_F(BorrowedTest, IsReadBackAfterAnOpHasUpdatedIt) {
  const Shared<Op> op = Record("aten::sum", "", {weights_, {}});
  const Shared<Op> update = Record("aten::fill_", "Scalar", {weights_, 2});
  EXPECT_TRUE(RestoresTo(op->inputs[0], at::zeros({kRows})));
  EXPECT_TRUE(RestoresTo(update->outputs[0], at::full({kRows}, 2.0F)));
}

}  // namespace
}  // namespace nanhound
