#include <cstdint>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "tests/kernels/scanner_fixture.h"

namespace nanhound {
namespace {

TEST_P(ScannerTest, CopiesExactlyItsBytesAtEveryPairOfAlignments) {
  constexpr int kSpacing = 128;
  const std::string contents = RandomBytes(kSpacing, random_);
  const Buffer from(GetParam(), contents);
  for (const uint64_t bytes : {0, 1, 15, 16, 17, 33, 100}) {
    std::string expected(256 * kSpacing, '\0');
    const Buffer to(GetParam(), expected);
    std::vector<CopyItem> items;
    for (int i = 0; i < 256; ++i) {
      const int offset = i * kSpacing + i / 16;
      items.push_back({to.data() + offset, from.data() + i % 16, bytes});
      expected.replace(offset, bytes, contents, i % 16, bytes);
    }
    ASSERT_EQ(scanner_->Copy(items, nullptr), absl::OkStatus());
    EXPECT_TRUE(to.Read(0, expected.size()) == expected) << bytes << " bytes";
  }
}

TEST_P(ScannerTest, CopiesItemsOfManyBlocksBesideSmallOnes) {
  constexpr int kLarge = 12'000'017;
  const std::string contents = RandomBytes(kLarge + 8, random_);
  const Buffer from(GetParam(), contents);
  for (const int shift : {0, 1, 2, 8}) {
    const Buffer to(GetParam(), kLarge + 33);
    ASSERT_EQ(scanner_->Copy({{to.data(), from.data(), 16},
                              {to.data() + 16, from.data() + shift, kLarge},
                              {to.data() + 16 + kLarge, from.data(), 16}},
                             nullptr),
              absl::OkStatus());
    EXPECT_TRUE(to.Read(0, kLarge + 33) == contents.substr(0, 16) +
                                               contents.substr(shift, kLarge) +
                                               contents.substr(0, 16) + '\0')
        << "shift " << shift;
  }
}

TEST_P(ScannerTest, CopiesRowsInTheOrderGiven) {
  constexpr int kRows = 300;
  for (const uint64_t row_bytes : {16, 48, 512, 20'000}) {
    const std::string table = RandomBytes(kRows * row_bytes, random_);
    std::vector<int64_t> rows(1001);
    std::string expected;
    for (int64_t& row : rows) {
      row = static_cast<int64_t>(random_() % kRows);
      expected += table.substr(row * row_bytes, row_bytes);
    }
    expected += '\0';
    const Buffer from(GetParam(), table);
    const Buffer indices(GetParam(), BytesOf(rows));
    const Buffer to(GetParam(), expected.size());
    const RowsItem item{to.data(), from.data(),
                        reinterpret_cast<const int64_t*>(indices.data()),
                        rows.size(), row_bytes};
    ASSERT_EQ(scanner_->CopyRows(item, nullptr), absl::OkStatus());
    EXPECT_TRUE(to.Read(0, expected.size()) == expected) << row_bytes;
  }
}

TEST_P(ScannerTest, CopiesNothingWhenGivenNothing) {
  EXPECT_EQ(scanner_->CopyRows({}, nullptr), absl::OkStatus());
  EXPECT_EQ(scanner_->Copy({}, nullptr), absl::OkStatus());
  EXPECT_EQ(scanner_->Copy({CopyItem()}, nullptr), absl::OkStatus());
}

TEST_P(ScannerTest, CopiesToTheEndOfAHugeItem) {
  constexpr uint64_t kBytes = (1ULL << 31) + 37;
  const std::string end = RandomBytes(100'000, random_);
  Buffer from(GetParam(), kBytes);
  from.Write(kBytes - end.size(), end);
  const Buffer to(GetParam(), kBytes);
  ASSERT_EQ(scanner_->Copy({{to.data(), from.data(), kBytes}}, nullptr),
            absl::OkStatus());
  EXPECT_TRUE(to.Read(kBytes - end.size(), end.size()) == end);
}

}  // namespace
}  // namespace nanhound
