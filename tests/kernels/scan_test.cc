#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/kernels/reference.h"
#include "tests/kernels/scanner_fixture.h"

namespace nanhound {
namespace {

using ::testing::ElementsAre;

template <typename Bits>
std::string EveryPattern() {
  std::vector<Bits> patterns(size_t{1} << 8 * sizeof(Bits));
  for (size_t i = 0; i < patterns.size(); ++i) patterns[i] = i;
  return BytesOf(patterns);
}

TEST_P(ScannerTest, KnowsEachFormatsLargestValueAndNonFinitePatterns) {
  const Buffer bytes(GetParam(), EveryPattern<uint8_t>());
  const Buffer halves(GetParam(), EveryPattern<uint16_t>());
  EXPECT_THAT(Scan({{halves.data(), Format::kFloat16, {{65536, 1}}},
                    {halves.data(), Format::kBFloat16, {{65536, 1}}},
                    {bytes.data(), Format::kFloat8E4M3FN, {{256, 1}}},
                    {bytes.data(), Format::kFloat8E4M3FNUZ, {{256, 1}}},
                    {bytes.data(), Format::kFloat8E5M2, {{256, 1}}},
                    {bytes.data(), Format::kFloat8E5M2FNUZ, {{256, 1}}},
                    {bytes.data(), Format::kFloat8E8M0FNU, {{256, 1}}}}),
              ElementsAre(Census{2046, 1, 1, 65504},
                          Census{254, 1, 1, 0x1.FEp127}, Census{2, 0, 0, 448},
                          Census{1, 0, 0, 240}, Census{6, 1, 1, 57344},
                          Census{1, 0, 0, 57344}, Census{1, 0, 0, 0x1p127}));
}

template <typename Element>
void ExpectSquares(Backend backend, Scanner& scanner, Format format,
                   const std::vector<std::pair<Element, double>>& values) {
  std::vector<Element> elements(300'001);
  for (size_t i = 0; i < elements.size(); ++i)
    elements[i] = values[i % values.size()].first;
  const auto sum = [&](size_t first, size_t count, size_t stride) {
    double total = 0;
    for (size_t i = 0; i < count; ++i)
      total += std::pow(values[(first + i * stride) % values.size()].second, 2);
    return total;
  };
  const Buffer buffer(backend, BytesOf(elements));
  const char* second = buffer.data() + sizeof(Element);
  const std::vector<ScanItem> items = {
      {second, format, {{300'000, 1}}, true},
      {second, format, {{5, 0}, {1000, 7}}, true},
      {buffer.data(), format, {{1, 1}}, true},
      {second, format, {{300'000, 1}}}};
  const auto scan = scanner.Scan(items, nullptr);
  ASSERT_TRUE(scan.ok() && (*scan)->Wait(kPatience).ok());
  const double expected[] = {sum(1, 300'000, 1), 5 * sum(1, 1000, 7),
                             sum(0, 1, 1), 0};
  for (size_t i = 0; i < items.size(); ++i)
    EXPECT_NEAR((*scan)->answer()[i].squares, expected[i], 1e-5 * expected[i]);
}

TEST_P(ScannerTest, SumsTheSquaresOfTheItemsThatAsk) {
  // The first of each is tiny, and subnormal in float16.
  ExpectSquares<uint16_t>(GetParam(), *scanner_, Format::kFloat16,
                          {{0x0003, 0x3p-24}, {0xC200, -3}, {0x3800, 0.5}});
  ExpectSquares<uint16_t>(GetParam(), *scanner_, Format::kBFloat16,
                          {{0x3000, 0x1p-31}, {0xC040, -3}, {0x3F00, 0.5}});
  ExpectSquares<float>(GetParam(), *scanner_, Format::kFloat32,
                       {{0x1p-40, 0x1p-40}, {-3, -3}, {0.5, 0.5}});
  ExpectSquares<double>(GetParam(), *scanner_, Format::kFloat64,
                        {{1e-100, 1e-100}, {-3e100, -3e100}, {0.5, 0.5}});
}

TEST_P(ScannerTest, JudgesEvery8BitPatternAloneAndInEveryLane) {
  // Pattern p in lane l is byte l of vector 16 * p + l.
  std::string contents(256 * 16 * 16, '\0');
  for (int i = 0; i < 256 * 16; ++i) contents[16 * i + i % 16] = i / 16;
  const Buffer buffer(GetParam(), contents);
  for (const Format format : kAllFormats) {
    if (WidthOf(format) != 1) continue;
    std::vector<ScanItem> items;
    for (int i = 0; i < 256 * 16; ++i) {
      items.push_back({buffer.data() + 16 * i, format, {{16, 1}}});
      if (i % 16 == 0)
        items.push_back({buffer.data() + 16 * i, format, {{1, 1}}});
    }
    ExpectReferenceAnswers(items, buffer, contents);
  }
}

TEST_P(ScannerTest, JudgesEvery16BitPatternInAHugeBatch) {
  std::vector<uint16_t> vectors(65536 * 8);
  for (int i = 0; i < 65536; ++i) vectors[8 * i + random_() % 8] = i;
  const std::string contents = BytesOf(vectors);
  const Buffer buffer(GetParam(), contents);
  for (const Format format : {Format::kFloat16, Format::kBFloat16}) {
    std::vector<ScanItem> items(65536);
    for (int i = 0; i < 65536; ++i) {
      items[i] = {buffer.data() + 16 * i, format, {{8, 1}}};
    }
    ExpectReferenceAnswers(items, buffer, contents);
  }
}

template <typename Float>
std::string EdgeValues() {
  using Limits = std::numeric_limits<Float>;
  return BytesOf<Float>({Limits::denorm_min(), -0.0, 0, 0, Limits::lowest(),
                         Limits::infinity(), -Limits::infinity(),
                         Limits::signaling_NaN()});
}

TEST_P(ScannerTest, KeepsTheExtremesOfWideFormatsExact) {
  const Buffer floats(GetParam(), EdgeValues<float>());
  const Buffer doubles(GetParam(), EdgeValues<double>());
  EXPECT_THAT(Scan({{floats.data(), Format::kFloat32, {{4, 1}}},
                    {floats.data(), Format::kFloat32, {{8, 1}}},
                    {doubles.data(), Format::kFloat64, {{4, 1}}},
                    {doubles.data(), Format::kFloat64, {{8, 1}}}}),
              ElementsAre(Census{0, 0, 0, 0x1p-149},
                          Census{1, 1, 1, std::numeric_limits<float>::max()},
                          Census{0, 0, 0, 0x1p-1074},
                          Census{1, 1, 1, std::numeric_limits<double>::max()}));
}

TEST_P(ScannerTest, ReadsExactlyItsElementsAtAnyAlignmentAndLength) {
  for (const Format format : kAllFormats) {
    for (const double bad_share : {0.0, 1.0}) {
      const std::string contents =
          RandomElements(format, 200, bad_share, random_);
      const Buffer buffer(GetParam(), contents);
      std::vector<ScanItem> items;
      for (int offset = 0; offset < 16; offset += WidthOf(format)) {
        for (const int count : {0, 1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 150}) {
          items.push_back({buffer.data() + offset, format, {{count, 1}}});
        }
      }
      ExpectReferenceAnswers(items, buffer, contents);
    }
  }
}

TEST_P(ScannerTest, MatchesTheReferenceOnItemsOfManyBlocks) {
  for (const Format format : kAllFormats) {
    const int width = WidthOf(format);
    const int64_t count = 1'100'003 / width;
    for (const double bad_share : {0.0, 1e-4, 0.5}) {
      const std::string contents =
          RandomElements(format, count, bad_share, random_);
      const Buffer buffer(GetParam(), contents);
      ExpectReferenceAnswers(
          {{buffer.data() + width, format, {{count - 1, 1}}},
           {buffer.data(), format, {{count / 1001, 1001}, {999, 1}}}},
          buffer, contents);
    }
  }
}

TEST_P(ScannerTest, MatchesTheReferenceOnRandomStrides) {
  constexpr int64_t kStrides[] = {0, 1, 1, 2, 3, 8, 16, 40, 48, 67, 256};
  for (const Format format : kAllFormats) {
    const std::string contents = RandomElements(format, 20'000, 0.05, random_);
    const Buffer buffer(GetParam(), contents);
    std::vector<ScanItem> items(150);
    for (ScanItem& item : items) {
      item.data = buffer.data() + random_() % 17 * WidthOf(format);
      item.format = format;
      item.dims.resize(1 + random_() % 4);
      for (Dim& dim : item.dims) {
        dim = {static_cast<int64_t>(1 + random_() % 6),
               kStrides[random_() % std::size(kStrides)]};
      }
      if (random_() % 2 == 0) {
        item.dims.back() = {static_cast<int64_t>(1 + random_() % 70), 1};
      }
      std::shuffle(item.dims.begin(), item.dims.end(), random_);
    }
    ExpectReferenceAnswers(items, buffer, contents);
  }
}

TEST_P(ScannerTest, Takes64Dimensions) {
  const std::string contents =
      RandomElements(Format::kFloat16, 999, 0.1, random_);
  const Buffer buffer(GetParam(), contents);
  ScanItem item = {buffer.data(), Format::kFloat16};
  for (int d = 0; d < 64; ++d) item.dims.push_back({d % 5 == 0 ? 2 : 1, d + 3});
  // More dimensions in all than one launch has room for.
  ExpectReferenceAnswers(std::vector(7, item), buffer, contents);
}

TEST_P(ScannerTest, AnswersManyItemsOfMixedFormatsAndSizesInOrder) {
  const std::string contents = RandomBytes(1 << 20, random_);
  const Buffer buffer(GetParam(), contents);
  for (const int count : {1, 8, 9, 119, 120, 121, 240, 500}) {
    std::vector<ScanItem> items(count);
    for (ScanItem& item : items) {
      const int64_t size = random_() % (random_() % 30 == 0 ? 100'000 : 300);
      item = {buffer.data() + random_() % 1000 * 8,
              kAllFormats[random_() % std::size(kAllFormats)],
              {{size, 1}}};
    }
    ExpectReferenceAnswers(items, buffer, contents);
  }
}

TEST_P(ScannerTest, FindsNothingInEmptyItems) {
  EXPECT_THAT(Scan({}), ElementsAre());
  EXPECT_THAT(Scan({{nullptr, Format::kFloat8E8M0FNU, {{0, 1}}},
                    {nullptr, Format::kFloat32, {{3, 5}, {0, 0}}}}),
              ElementsAre(Census{}, Census{}));
}

TEST_P(ScannerTest, CountsABroadcastElementEachTimeItShows) {
  const Buffer buffer(GetParam(), BytesOf<uint16_t>({0xFC00, 0x4000}));
  EXPECT_THAT(
      Scan({{buffer.data(), Format::kFloat16, {{1LL << 40, 0}, {2, 1}}}}),
      ElementsAre(Census{0, 0, 1ULL << 40, 2}));
}

TEST_P(ScannerTest, ReadsMisalignedDataOnTheCpuAndRefusesItOnAGpu) {
  const Buffer buffer(GetParam(), "x" + BytesOf<uint16_t>({0xFC00, 0x4000}));
  const ScanItem item = {buffer.data() + 1, Format::kFloat16, {{2, 1}}};
  if (GetParam() != Backend::kCuda) {
    EXPECT_THAT(Scan({item}), ElementsAre(Census{0, 0, 1, 2}));
  } else {
    EXPECT_EQ(scanner_->Scan({item}, nullptr).status().code(),
              absl::StatusCode::kInvalidArgument);
  }
}

TEST_P(ScannerTest, RefusesItemsThatWouldTrap) {
  const Buffer buffer(GetParam(), 64);
  const std::vector<ScanItem> items = {
      {nullptr, Format::kFloat32, {{2, 1}}},
      {buffer.data(), Format::kFloat32, {{-2, 1}}},
      {buffer.data(), Format::kFloat32, {{2, -1}}},
      {buffer.data(), Format::kFloat32, {{1LL << 40, 0}, {1LL << 40, 0}}}};
  for (const ScanItem& item : items) {
    EXPECT_EQ(scanner_->Scan({item}, nullptr).status().code(),
              absl::StatusCode::kInvalidArgument);
  }
}

TEST_P(ScannerTest, KeepsAnswersApartWhenManyAreOutstandingOrDropped) {
  const Buffer buffer(GetParam(), std::string(2000, '\xff'));
  std::vector<std::unique_ptr<PendingScan>> kept;
  for (int i = 0; i < 600; ++i) {
    const ScanItem item = {buffer.data(), Format::kFloat16, {{i, 1}}};
    ASSERT_TRUE(scanner_->Scan({item, item}, nullptr).ok());
    kept.push_back(scanner_->Scan({item}, nullptr).value());
  }
  for (uint64_t i = 0; i < kept.size(); ++i) {
    ASSERT_EQ(kept[i]->Wait(kPatience), absl::OkStatus());
    EXPECT_TRUE(kept[i]->Ready());
    ASSERT_THAT(kept[i]->answer(), ElementsAre(Census{.nan = i}));
  }
}

TEST_P(ScannerTest, ReachesTheEndOfAHugeItem) {
  constexpr int64_t kCount = (1LL << 31) + 4099;
  Buffer buffer(GetParam(), 2 * kCount);
  buffer.Write(0, BytesOf<uint16_t>({0x7E00}));
  buffer.Write(1LL << 32, BytesOf<uint16_t>({0x7C00, 0xC500}));
  buffer.Write(2 * kCount - 2, BytesOf<uint16_t>({0xFC00}));
  EXPECT_THAT(
      Scan({{buffer.data(), Format::kFloat16, {{kCount, 1}}},
            {buffer.data(), Format::kFloat16, {{2, 1LL << 31}, {99, 1}}}}),
      ElementsAre(Census{1, 1, 1, 5}, Census{1, 1, 0, 5}));
}

TEST_P(ScannerTest, CountsAHugeNumberOfNans) {
  constexpr int64_t kSide = 65600;
  const Buffer buffer(GetParam(), std::string(17 * kSide, '\xff'));
  EXPECT_THAT(
      Scan({{buffer.data(), Format::kFloat8E4M3FN, {{kSide, 16}, {kSide, 1}}}}),
      ElementsAre(Census{.nan = kSide * kSide}));
}

}  // namespace
}  // namespace nanhound
