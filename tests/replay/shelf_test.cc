#include "replay/shelf.h"

#include <ATen/ops/randn.h>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "proto/io/trace_reader.h"
#include "replay/loaded_slice.h"
#include "replay/step_comparison.h"
#include "tests/replay/recorder.h"

namespace nanhound::replay {
namespace {

TEST(ShelfTest, WhatIsNeededLastGoesFirstAndOnlyAsMuchAsItMust) {
  Shelf shelf(/*ops=*/100, at::kCPU, [] { return 0; });
  const at::Tensor tensor = at::randn({25});
  const Shelf::Handle now = shelf.Put(tensor, 50);
  const Shelf::Handle soon = shelf.Put(tensor, 60);
  const Shelf::Handle next_run = shelf.Put(tensor, 10);
  const Shelf::Handle blob = shelf.Put(tensor, 99, /*may_drop=*/true);
  shelf.MakeRoom(50, 200);
  EXPECT_TRUE(blob->dropped());
  EXPECT_FALSE(next_run->Get().is_same(tensor));
  EXPECT_TRUE(next_run->Get().equal(tensor));
  EXPECT_TRUE(soon->Get().is_same(tensor));
  shelf.MakeRoom(50, 1000);
  EXPECT_TRUE(now->Get().is_same(tensor));
  EXPECT_EQ(shelf.most_moved_bytes(), 200);
}

TEST(ShelfTest, AStepInPiecesGivesTheSameComparison) {
  Recorder recorder;
  const at::Tensor x = at::randn({64});
  // Both are used again long after, and only fp32 keeps the first's digits.
  const at::Tensor high =
      recorder.Op("aten::add.Tensor", {x.to(at::kBFloat16), Wrapped(500)});
  const at::Tensor order = recorder.Op("aten::argmax", {x});
  at::Tensor other = x;
  for (int i = 0; i < 40; ++i) other = recorder.Op("aten::neg", {other});
  const at::Tensor low = recorder.Op("aten::sub.Tensor", {high, Wrapped(500)});
  recorder.Op("aten::mul.Tensor",
              {recorder.Op("aten::mul.Tensor", {low, other}), order});
  recorder.finding().set_kind(pb::KIND_SAVED_STEP);
  const int last = recorder.slice().ops_size() - 1;
  pb::Slice::Subject& subject = *recorder.slice().add_subjects();
  subject.set_type(pb::Slice::Subject::OUTPUT);
  *subject.mutable_tensor() = recorder.op(last).outputs(0).tensor();
  subject.set_op(last);
  const auto trace = TraceReader::Open(recorder.Save());
  ASSERT_TRUE(trace.ok());

  const auto compare = [&](bool in_pieces) {
    const auto loaded = LoadedSlice::Create(recorder.slice(), **trace, "cpu",
                                            /*asserted=*/false);
    if (in_pieces) (*loaded)->LimitMemory([] { return 0; });
    return CompareWithFp32(**loaded, Depth::kSites).value();
  };
  const pb::Comparison whole = compare(false);
  pb::Comparison pieces = compare(true);
  EXPECT_FALSE(whole.agrees());
  EXPECT_TRUE(whole.fix_agrees());
  EXPECT_THAT(pieces.notes(),
              testing::ElementsAre(testing::HasSubstr("in pieces")));
  pieces.clear_notes();
  EXPECT_EQ(pieces.DebugString(), whole.DebugString());
}

}  // namespace
}  // namespace nanhound::replay
