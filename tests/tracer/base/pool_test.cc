#include "tracer/base/pool.h"

#include <cstdint>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "absl/base/config.h"
#include "gtest/gtest.h"

namespace nanhound {
namespace {

TEST(PoolTest, LiveBlocksOfAnySizeAreAlignedAndKeepTheirBytes) {
  struct Block {
    void* address = nullptr;
    std::string bytes;
  };
  Pool pool;
  const Pool::Scope scope(&pool);
  std::mt19937 random(0);
  std::vector<Block> blocks(20'000);  // Enough for several chunks.
  const auto release = [](const Block& block) {
    if (block.address == nullptr) return;
    EXPECT_EQ(
        std::memcmp(block.address, block.bytes.data(), block.bytes.size()), 0);
    Pool::Free(block.address, block.bytes.size());
  };
  for (int i = 0; i < 100'000; ++i) {
    Block& block = blocks[random() % blocks.size()];
    release(block);
    block.bytes.assign(random() % 1200, static_cast<char>(i));
    block.address = Pool::Allocate(block.bytes.size());
    ASSERT_EQ(reinterpret_cast<uintptr_t>(block.address) % Pool::kAlignment, 0);
    std::memcpy(block.address, block.bytes.data(), block.bytes.size());
  }
  for (const Block& block : blocks) release(block);
}

TEST(PoolTest, ABlockGoesBackToItsOwnPoolAndIsTheNextOneOut) {
#ifdef ABSL_HAVE_ADDRESS_SANITIZER
  GTEST_SKIP() << "blocks come from malloc";
#endif
  Pool own;
  Pool other;
  const Pool::Scope scope(&own);
  Shared<int> number = MakeShared<int>(1);
  const int* address = number.get();
  {
    const Pool::Scope inner(&other);
    number.reset();
    EXPECT_NE(MakeShared<int>(2).get(), address);
  }
  EXPECT_EQ(MakeShared<int>(3).get(), address);
}

}  // namespace
}  // namespace nanhound
