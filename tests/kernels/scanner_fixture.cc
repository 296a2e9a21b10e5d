#include "tests/kernels/scanner_fixture.h"

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <utility>

#include "tests/kernels/reference.h"

#ifdef NANHOUND_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace nanhound {
namespace {

#ifdef NANHOUND_WITH_CUDA
char* GpuAllocate(size_t bytes) {
  void* data = nullptr;
  EXPECT_EQ(cudaMalloc(&data, bytes), cudaSuccess);
  EXPECT_EQ(cudaMemset(data, 0, bytes), cudaSuccess);
  EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
  return static_cast<char*>(data);
}

void GpuFree(char* data) { cudaFree(data); }

void GpuCopy(char* to, const char* from, size_t bytes) {
  EXPECT_EQ(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), cudaSuccess);
  EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
}
#else
// The CUDA tests skip before they make a buffer.
char* GpuAllocate(size_t) { std::abort(); }
void GpuFree(char*) { std::abort(); }
void GpuCopy(char*, const char*, size_t) { std::abort(); }
#endif

void OnThreeThreads(int64_t count,
                    const std::function<void(int64_t, int64_t)>& body) {
  const std::jthread first(body, 0, count / 3);
  const std::jthread second(body, count / 3, count / 2);
  body(count / 2, count);
}

// Bit patterns that are not finite in some format of this width.
std::vector<uint64_t> Specials(int width) {
  switch (width) {
    case 1:
      return {0x7C, 0xFC, 0x7D, 0x7F, 0xFF, 0x80};
    case 2:
      return {0x7C00, 0xFC00, 0x7C01, 0x7F80, 0xFF80, 0x7F81, 0xFFFF};
    case 4:
      return {0x7F800000, 0xFF800000, 0x7F800001, 0xFFFFFFFF};
    default:
      return {0x7FF0000000000000, 0xFFF0000000000000, 0x7FF0000000000001,
              0xFFFFFFFFFFFFFFFF};
  }
}

std::string BackendName(const testing::TestParamInfo<Backend>& info) {
  constexpr const char* kNames[] = {"Cpu", "CpuThreads", "Cuda"};
  return kNames[static_cast<int>(info.param)];
}

}  // namespace

Buffer::Buffer(Backend backend, size_t bytes)
    : on_gpu_(backend == Backend::kCuda),
      data_(on_gpu_ ? GpuAllocate(bytes)
                    : static_cast<char*>(std::calloc(bytes, 1))) {}

Buffer::Buffer(Backend backend, absl::string_view contents)
    : Buffer(backend, contents.size()) {
  Write(0, contents);
}

Buffer::~Buffer() { on_gpu_ ? GpuFree(data_) : std::free(data_); }

void Buffer::Write(size_t offset, absl::string_view bytes) {
  if (on_gpu_) return GpuCopy(data_ + offset, bytes.data(), bytes.size());
  std::memcpy(data_ + offset, bytes.data(), bytes.size());
}

std::string Buffer::Read(size_t offset, size_t bytes) const {
  if (!on_gpu_) return {data_ + offset, bytes};
  std::string contents(bytes, '\0');
  GpuCopy(contents.data(), data_ + offset, bytes);
  return contents;
}

std::string RandomBytes(size_t count, std::mt19937_64& random) {
  std::vector<uint64_t> words(count / sizeof(uint64_t) + 1);
  for (uint64_t& word : words) word = random();
  return BytesOf(words).substr(0, count);
}

std::string RandomElements(Format format, size_t count, double bad_share,
                           std::mt19937_64& random) {
  const int width = WidthOf(format);
  const std::vector<uint64_t> specials = Specials(width);
  std::bernoulli_distribution is_bad(bad_share);
  std::string bytes(count * width, '\0');
  for (size_t offset = 0; offset < bytes.size(); offset += width) {
    const bool bad = is_bad(random);
    do {
      const uint64_t bits =
          bad ? specials[random() % specials.size()] : random();
      std::memcpy(&bytes[offset], &bits, width);
    } while (std::isfinite(ValueAt(&bytes[offset], format)) == bad);
  }
  return bytes;
}

std::string WhyNoGpu() {
#ifdef NANHOUND_WITH_CUDA
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaSuccess && count > 0) return "";
  return std::string("no GPU: ") + cudaGetErrorString(error);
#else
  return "built without CUDA";
#endif
}

void ScannerTest::SetUp() {
  if (GetParam() == Backend::kCpu) {
    scanner_ = MakeCpuScanner();
  } else if (GetParam() == Backend::kCpuThreads) {
    scanner_ = MakeCpuScanner({.parallel_for = OnThreeThreads});
  } else {
    if (const std::string why = WhyNoGpu(); !why.empty()) GTEST_SKIP() << why;
    auto scanner = MakeCudaScanner(0);
    ASSERT_TRUE(scanner.ok()) << scanner.status();
    scanner_ = *std::move(scanner);
  }
}

std::vector<Census> ScannerTest::Scan(const std::vector<ScanItem>& items) {
  const auto pending = scanner_->Scan(items, nullptr);
  const absl::Status status =
      pending.ok() ? (*pending)->Wait(kPatience) : pending.status();
  EXPECT_EQ(status, absl::OkStatus());
  return status.ok() ? (*pending)->answer() : std::vector<Census>();
}

std::optional<BadIndex> ScannerTest::Check(const IndexItem& item) {
  const auto pending = scanner_->CheckIndices(item, nullptr);
  const absl::Status status =
      pending.ok() ? (*pending)->Wait(kPatience) : pending.status();
  EXPECT_EQ(status, absl::OkStatus());
  return status.ok() ? (*pending)->answer() : std::nullopt;
}

void ScannerTest::ExpectReferenceAnswers(const std::vector<ScanItem>& items,
                                         const Buffer& buffer,
                                         const std::string& contents) {
  const std::vector<Census> answers = Scan(items);
  ASSERT_EQ(answers.size(), items.size());
  for (size_t i = 0; i < items.size(); ++i) {
    const ScanItem& item = items[i];
    const int64_t offset = static_cast<const char*>(item.data) - buffer.data();
    ASSERT_EQ(answers[i],
              ReferenceCensus(contents.data() + offset, item.format, item.dims))
        << "item " << i << " of format " << static_cast<int>(item.format)
        << " at byte " << offset << " with " << item.dims.size() << " dims";
  }
}

INSTANTIATE_TEST_SUITE_P(Every, ScannerTest,
                         testing::Values(Backend::kCpu, Backend::kCpuThreads,
                                         Backend::kCuda),
                         BackendName);

}  // namespace nanhound
