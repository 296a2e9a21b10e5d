#include <cstdint>
#include <optional>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/kernels/scanner_fixture.h"

namespace nanhound {
namespace {

using ::testing::AnyOf;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::IsEmpty;
using ::testing::Optional;

TEST_P(ScannerTest, AcceptsIndicesInRangeOrIgnored) {
  const Buffer buffer(GetParam(), BytesOf<int64_t>({-3, 0, 9, -100}));
  EXPECT_FALSE(Check({buffer.data(), true, {{4, 1}}, -3, 10, -100}));
  EXPECT_FALSE(Check({nullptr, true, {{0, 1}}, 0, 0}));
}

TEST_P(ScannerTest, ReportsTheFirstBadIndexAndKeepsThemAll) {
  const std::vector<int64_t> indices = {1, 10, -1, 1LL << 40};
  const Buffer buffer(GetParam(), BytesOf(indices));
  EXPECT_THAT(Check({buffer.data(), true, {{4, 1}}, 0, 10}),
              Optional(FieldsAre(10, 1, indices)));
  EXPECT_THAT(Check({buffer.data(), true, {{4, 1}}, 0, 11}),
              Optional(FieldsAre(-1, 2, indices)));
  EXPECT_THAT(Check({buffer.data(), true, {{4, 1}}, 0, 11, -1}),
              Optional(FieldsAre(1LL << 40, 3, indices)));
  EXPECT_THAT(Check({buffer.data(), true, {}, 0, 1}),
              Optional(FieldsAre(1, 0, ElementsAre(1))));
}

TEST_P(ScannerTest, GivesRowMajorPositionsOfStridedInt32Indices) {
  const Buffer buffer(GetParam(), BytesOf<int32_t>({0, -7, 2, 3, 99, 5}));
  EXPECT_THAT(Check({buffer.data(), false, {{3, 1}, {1, 9}, {2, 3}}, 0, 6}),
              Optional(FieldsAre(-7, 2, ElementsAre(0, 3, -7, 99, 2, 5))));
  EXPECT_THAT(Check({buffer.data(), false, {{3, 2}, {2, 0}}, 0, 6}),
              Optional(FieldsAre(99, 4, ElementsAre(0, 0, 2, 2, 99, 99))));
}

TEST_P(ScannerTest, KeepsUpTo65536Indices) {
  std::vector<int64_t> indices(1'000'000);
  for (size_t i = 0; i < indices.size(); ++i) indices[i] = i;
  const Buffer buffer(GetParam(), BytesOf(indices));
  indices.resize(65536);
  EXPECT_THAT(Check({buffer.data(), true, {{65536, 1}}, 0, 60000}),
              Optional(FieldsAre(60000, 60000, indices)));
  EXPECT_THAT(Check({buffer.data(), true, {{65537, 1}}, 0, 60000}),
              Optional(FieldsAre(60000, 60000, IsEmpty())));
  EXPECT_THAT(Check({buffer.data(), true, {{1'000'000, 1}}, 0, 900'001}),
              Optional(FieldsAre(900'001, 900'001, IsEmpty())));
}

TEST_P(ScannerTest, NeverGivesOneCheckTheIndicesOfAnother) {
  std::vector<int64_t> indices(600);
  for (size_t i = 0; i < indices.size(); ++i) indices[i] = i;
  const Buffer buffer(GetParam(), BytesOf(indices));
  std::vector<std::unique_ptr<PendingIndexCheck>> checks;
  for (const int64_t i : indices) {
    const IndexItem item = {buffer.data() + 8 * i, true, {}, 0, 300};
    checks.push_back(scanner_->CheckIndices(item, nullptr).value());
  }
  for (const int64_t i : indices) {
    ASSERT_EQ(checks[i]->Wait(kPatience), absl::OkStatus());
    if (i < 300) {
      EXPECT_FALSE(checks[i]->answer());
    } else {
      EXPECT_THAT(checks[i]->answer(),
                  Optional(FieldsAre(i, 0, AnyOf(ElementsAre(i), IsEmpty()))));
    }
  }
  EXPECT_THAT(checks[300]->answer(),
              Optional(FieldsAre(300, 0, ElementsAre(300))));
}

TEST_P(ScannerTest, KeepsIndicesAgainAfterAFailingCheckWasDropped) {
  const Buffer buffer(GetParam(), BytesOf<int64_t>({5, 6}));
  ASSERT_TRUE(
      scanner_->CheckIndices({buffer.data(), true, {}, 0, 1}, nullptr).ok());
  Scan({});
  EXPECT_THAT(Check({buffer.data() + 8, true, {}, 0, 1}),
              Optional(FieldsAre(6, 0, ElementsAre(6))));
}

}  // namespace
}  // namespace nanhound
