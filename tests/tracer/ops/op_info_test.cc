#include "tracer/ops/op_info.h"

#include <ATen/ops/zeros.h>

#include <optional>
#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/tracer/ops/op_testing.h"
#include "tracer/ops/index_bounds.h"

namespace nanhound {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

std::vector<std::string> Written(const OpInfo& op, const Stack& stack) {
  std::vector<std::string> names;
  for (size_t i = 0; i < stack.size(); ++i) {
    if (op.AccessTo(i, stack).writes)
      names.push_back(op.schema().arguments()[i].name());
  }
  return names;
}

TEST(OpInfoTest, BatchNormWritesItsStatisticsOnlyInTraining) {
  const OpInfo op = FindOp("aten::native_batch_norm");
  for (const bool training : {true, false}) {
    const at::Tensor mean = at::zeros({1});
    Stack stack = {Values({1, 3}, at::kFloat).view({2, 1}),
                   {},
                   {},
                   mean,
                   at::zeros({1}),
                   training,
                   0.5,
                   1e-5};
    const std::vector<std::string> written = Written(op, stack);
    op.Call(&stack);
    EXPECT_THAT(ValuesOf(mean), ElementsAre(training ? 1 : 0));
    if (training) {
      EXPECT_THAT(written, ElementsAre("running_mean", "running_var"));
    } else {
      EXPECT_THAT(written, IsEmpty());
    }
  }
}

TEST(OpInfoTest, AForeachOpWritesItsListThoughItReturnsNothing) {
  const OpInfo op = FindOp("aten::_foreach_add_.Scalar");
  EXPECT_EQ(op.type(), OpInfo::Type::kCompute);
  EXPECT_EQ(op.stem(), "add");
  EXPECT_TRUE(op.is_foreach());
  EXPECT_THAT(Written(op, WithDefaults(op, {})), ElementsAre("self"));
}

TEST(OpInfoTest, OverwrittenAndShapeOnlyArgumentsAreNotRead) {
  for (const char* name : {"aten::copy_", "aten::zero_", "aten::zeros_like"}) {
    const OpInfo op = FindOp(name);
    EXPECT_FALSE(op.AccessTo(0, WithDefaults(op, {})).reads) << name;
  }
  const OpInfo addmm = FindOp("aten::addmm");
  EXPECT_TRUE(addmm.AccessTo(0, WithDefaults(addmm, {})).reads);
  EXPECT_FALSE(addmm.AccessTo(0, WithDefaults(addmm, {{}, {}, {}, 0})).reads);
}

TEST(OpInfoTest, OpsHaveTheTypeOfWhatTheyDo) {
  EXPECT_EQ(FindOp("aten::mm").type(), OpInfo::Type::kCompute);
  EXPECT_EQ(FindOp("aten::t").type(), OpInfo::Type::kView);
  EXPECT_EQ(FindOp("aten::_unsafe_view").type(), OpInfo::Type::kView);
  EXPECT_EQ(FindOp("aten::resize_").type(), OpInfo::Type::kView);
  EXPECT_EQ(FindOp("aten::empty_like").type(), OpInfo::Type::kAllocation);
  EXPECT_EQ(FindOp("aten::linear").type(), OpInfo::Type::kComposite);
}

TEST(OpInfoTest, AttentionIsRandomOnlyWithDropout) {
  const OpInfo op = FindOp("aten::_scaled_dot_product_flash_attention");
  EXPECT_FALSE(op.IsRandom(WithDefaults(op, {{}, {}, {}, 0.0})));
  EXPECT_TRUE(op.IsRandom(WithDefaults(op, {{}, {}, {}, 0.1})));
}

// The bounds must be exactly the indices that the CPU kernel accepts.
void ExpectBoundsMatchKernel(
    const std::string& name,
    absl::FunctionRef<Stack(const at::Tensor&)> arguments) {
  const OpInfo op = FindOp(name);
  ASSERT_EQ(HowItAsserts(op), Asserts::kOnIndices) << name;
  for (int index = -14; index <= 14; ++index) {
    Stack stack = WithDefaults(op, arguments(Values({1.0 * index}, at::kLong)));
    const std::vector<IndexBounds> bounds = IndexBoundsOf(op, stack);
    ASSERT_EQ(bounds.size(), 1) << name;
    bool accepted = true;
    try {
      op.Call(&stack);
    } catch (const c10::Error&) {
      accepted = false;
    }
    EXPECT_EQ((index >= bounds[0].low && index < bounds[0].high) ||
                  index == bounds[0].ignored,
              accepted)
        << name << " with " << index;
  }
}

TEST(IndexBoundsTest, BoundsAreWhatTheKernelsAccept) {
  const at::Tensor table = at::zeros({3, 4});
  using Index = const at::Tensor&;
  using Indices = c10::List<std::optional<at::Tensor>>;
  ExpectBoundsMatchKernel("aten::embedding", [&](Index i) {
    return Stack{table, i};
  });
  ExpectBoundsMatchKernel("aten::take", [&](Index i) {
    return Stack{table, i};
  });
  ExpectBoundsMatchKernel("aten::index_select", [&](Index i) {
    return Stack{table, -1, i};
  });
  ExpectBoundsMatchKernel("aten::gather", [&](Index i) {
    return Stack{table, 1, i.view({1, 1})};
  });
  ExpectBoundsMatchKernel("aten::index_fill.int_Scalar", [&](Index i) {
    return Stack{table, 0, i, 1};
  });
  ExpectBoundsMatchKernel("aten::index.Tensor", [&](Index i) {
    return Stack{table,
                 Indices({std::optional<at::Tensor>(), std::optional(i)})};
  });
  ExpectBoundsMatchKernel("aten::index.Tensor", [&](Index i) {
    return Stack{
        at::zeros({1, 1, 5}),
        Indices({std::optional(at::zeros({1, 1}).eq(0)), std::optional(i)})};
  });
  ExpectBoundsMatchKernel("aten::nll_loss_forward", [&](Index i) {
    return Stack{table.slice(0, 0, 1), i, {}, 1, -7};
  });
}

TEST(IndexBoundsTest, ADimensionOutOfRangeGivesNoBounds) {
  const Stack stack = {at::zeros({3}), 5, Values({0}, at::kLong)};
  EXPECT_TRUE(IndexBoundsOf(FindOp("aten::index_select"), stack).empty());
}

TEST(IndexBoundsTest, ProbabilitiesAreAssertedOnByValue) {
  EXPECT_EQ(HowItAsserts(FindOp("aten::multinomial")), Asserts::kOnValues);
  EXPECT_EQ(HowItAsserts(FindOp("aten::bernoulli_.float")), Asserts::kNever);
}

}  // namespace
}  // namespace nanhound
