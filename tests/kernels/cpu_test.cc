#include <random>
#include <string>

#include "gtest/gtest.h"
#include "kernels/cpu_tally.h"
#include "kernels/layout.h"
#include "tests/kernels/reference.h"
#include "tests/kernels/scanner_fixture.h"

namespace nanhound {
namespace {

TEST(CpuScannerTest, PortableCodeMatchesTheReference) {
  constexpr int64_t kCount = 20'011;
  std::mt19937_64 random(1);
  for (const Format format : kAllFormats) {
    for (const double bad_share : {0.0, 1e-4, 0.5, 1.0}) {
      const std::string bytes =
          RandomElements(format, kCount, bad_share, random);
      const CensusRule rule = {format, kCount};
      EXPECT_EQ(rule.Apply(PortableRowTallier(format)(bytes.data(), kCount)),
                ReferenceCensus(bytes.data(), format, {{kCount, 1}}));
    }
  }
}

TEST(CpuScannerTest, DelaysItsAnswerByTheGivenPolls) {
  const auto scanner = MakeCpuScanner({.delay_polls = 2});
  const auto pending = scanner->Scan({}, nullptr).value();
  EXPECT_FALSE(pending->Ready());
  EXPECT_FALSE(pending->Ready());
  EXPECT_TRUE(pending->Ready());
}

TEST(CpuScannerTest, WaitingEndsTheDelay) {
  const auto scanner = MakeCpuScanner({.delay_polls = 2});
  const auto pending = scanner->Scan({}, nullptr).value();
  EXPECT_EQ(pending->Wait(absl::ZeroDuration()), absl::OkStatus());
  EXPECT_TRUE(pending->Ready());
}

TEST(MakeCudaScannerTest, RefusesADeviceThatIsNotThere) {
  EXPECT_FALSE(MakeCudaScanner(1000).ok());
  EXPECT_FALSE(MakeCudaScanner(-1).ok());
}

}  // namespace
}  // namespace nanhound
