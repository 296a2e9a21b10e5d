#ifndef NANHOUND_TESTS_KERNELS_SCANNER_FIXTURE_H_
#define NANHOUND_TESTS_KERNELS_SCANNER_FIXTURE_H_

#include <cstdint>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "gtest/gtest.h"
#include "kernels/scanner.h"

namespace nanhound {

inline constexpr absl::Duration kPatience = absl::Minutes(5);

enum class Backend { kCpu, kCpuThreads, kCuda };

// Zeroed memory that a backend's scanner can use, aligned to 16 bytes.
class Buffer {
 public:
  Buffer(Backend backend, size_t bytes);
  Buffer(Backend backend, absl::string_view contents);
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer();

  char* data() const { return data_; }
  // These wait for the device.
  void Write(size_t offset, absl::string_view bytes);
  std::string Read(size_t offset, size_t bytes) const;

 private:
  bool on_gpu_;
  char* data_ = nullptr;
};

template <typename T>
std::string BytesOf(const std::vector<T>& values) {
  const auto* bytes = reinterpret_cast<const char*>(values.data());
  return {bytes, bytes + values.size() * sizeof(T)};
}

std::string RandomBytes(size_t count, std::mt19937_64& random);

// Random finite elements, of which about `bad_share` are NaN or infinite.
std::string RandomElements(Format format, size_t count, double bad_share,
                           std::mt19937_64& random);

// Why there is no GPU to test, or nothing if there is one.
std::string WhyNoGpu();

// Runs on every backend, and skips CUDA where there is no GPU.
class ScannerTest : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override;

  std::vector<Census> Scan(const std::vector<ScanItem>& items);
  std::optional<BadIndex> Check(const IndexItem& item);

  // Scans `items`, which point into `buffer`, a copy of `contents`.
  void ExpectReferenceAnswers(const std::vector<ScanItem>& items,
                              const Buffer& buffer,
                              const std::string& contents);

  std::unique_ptr<Scanner> scanner_;
  std::mt19937_64 random_{1};
};

}  // namespace nanhound

#endif  // NANHOUND_TESTS_KERNELS_SCANNER_FIXTURE_H_
