// Measures the scanner and prints one JSON object per line. It uses the GPU if
// there is one; `scan_bench cpu` measures one CPU thread instead.

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "kernels/layout.h"
#include "kernels/scanner.h"

#ifdef NANHOUND_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace nanhound {
namespace {

constexpr int64_t kBytes = 1 << 30;

void Require(const absl::Status& status) {
  if (status.ok()) return;
  absl::FPrintF(stderr, "scan_bench: %s\n", status.message());
  std::exit(1);
}

template <typename Work>
double Seconds(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start)
      .count();
}

double Median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

// Twice kBytes: random bits that are finite in every format measured, and then
// bits that are NaN in all of them.
std::shared_ptr<char> MakeData(bool on_gpu) {
  const auto words =
      std::make_shared<std::vector<uint64_t>>(kBytes / 4, ~uint64_t{0});
  std::mt19937_64 random(1);
  std::generate_n(words->begin(), kBytes / 8,
                  [&] { return random() & 0xBFBFBFBFBFBFBFBF; });
  if (!on_gpu) return {words, reinterpret_cast<char*>(words->data())};
#ifdef NANHOUND_WITH_CUDA
  void* data = nullptr;
  if (cudaMalloc(&data, 2 * kBytes) == cudaSuccess &&
      cudaMemcpy(data, words->data(), 2 * kBytes, cudaMemcpyDefault) ==
          cudaSuccess) {
    return {static_cast<char*>(data), cudaFree};
  }
#endif
  Require(absl::ResourceExhaustedError("cannot put 2 GiB on the GPU"));
  return nullptr;
}

class Bench {
 public:
  Bench(std::unique_ptr<Scanner> scanner, bool on_gpu)
      : scanner_(std::move(scanner)),
        on_gpu_(on_gpu),
        data_(MakeData(on_gpu)) {}

  void Run() {
    char* clean = data_.get();
    char* nans = clean + kBytes;
    const std::pair<const char*, Format> formats[] = {
        {"scan_fp16", Format::kFloat16},
        {"scan_bf16", Format::kBFloat16},
        {"scan_fp32", Format::kFloat32},
        {"scan_fp64", Format::kFloat64},
        {"scan_fp8_e4m3fn", Format::kFloat8E4M3FN}};
    for (const auto& [name, format] : formats) {
      ScanSpeed(name, {{clean, format, {{kBytes / ElementBytes(format), 1}}}});
    }
    ScanSpeed("scan_fp16_all_nan",
              {{nans, Format::kFloat16, {{kBytes / 2, 1}}}});
    ScanSpeed("scan_fp16_rows_768_of_1024",
              {{clean, Format::kFloat16, {{kBytes / 2048, 1024}, {768, 1}}}});
    ScanSpeed("scan_fp16_256_items", Pieces(256, kBytes / 256));
    CopySpeed("copy", {nans, clean, kBytes});
    CopySpeed("copy_misaligned", {nans, clean + 2, kBytes - 2});
    CallCost("scan_1_small_item", Pieces(1, 4096));
    CallCost("scan_200_small_items", Pieces(200, 4096));
  }

 private:
  std::vector<ScanItem> Pieces(int count, int64_t bytes) const {
    std::vector<ScanItem> items(count);
    for (int i = 0; i < count; ++i) {
      items[i] = {data_.get() + i * bytes, Format::kFloat16, {{bytes / 2, 1}}};
    }
    return items;
  }

  std::unique_ptr<PendingScan> Submit(const std::vector<ScanItem>& items) {
    auto pending = scanner_->Scan(items, nullptr);
    Require(pending.status());
    return *std::move(pending);
  }

  static void Await(PendingScan& pending) {
    Require(pending.Wait(absl::Minutes(1)));
  }

  template <typename Work>
  void Speed(const char* name, double bytes, const Work& work) {
    const int calls = on_gpu_ ? 20 : 1;
    std::vector<double> seconds(7);
    for (double& sample : seconds) {
      sample = Seconds([&] {
        for (int i = 0; i < calls; ++i) work();
        Await(*Submit({}));
      });
    }
    absl::PrintF("{\"name\": \"%s\", \"device\": \"%s\", \"gb_per_s\": %.1f}\n",
                 name, device(), calls * bytes / Median(seconds) / 1e9);
  }

  void ScanSpeed(const char* name, const std::vector<ScanItem>& items) {
    double bytes = 0;
    for (const ScanItem& item : items) {
      double item_bytes = ElementBytes(item.format);
      for (const Dim& dim : item.dims) item_bytes *= dim.size;
      bytes += item_bytes;
    }
    Speed(name, bytes, [&] { Submit(items); });
  }

  // Counts the bytes read and the bytes written.
  void CopySpeed(const char* name, const CopyItem& item) {
    Speed(name, 2.0 * item.bytes,
          [&] { Require(scanner_->Copy({item}, nullptr)); });
  }

  // How long the call takes, and how long until its answer has been read.
  void CallCost(const char* name, const std::vector<ScanItem>& items) {
    std::vector<double> host(1001);
    std::vector<double> answered(host.size());
    for (size_t i = 0; i < host.size(); ++i) {
      std::unique_ptr<PendingScan> pending;
      host[i] = Seconds([&] { pending = Submit(items); });
      answered[i] = host[i] + Seconds([&] { Await(*pending); });
    }
    absl::PrintF(
        "{\"name\": \"%s\", \"device\": \"%s\", \"host_us\": %.2f, "
        "\"answered_us\": %.2f}\n",
        name, device(), Median(host) * 1e6, Median(answered) * 1e6);
  }

  const char* device() const { return on_gpu_ ? "cuda" : "cpu"; }

  std::unique_ptr<Scanner> scanner_;
  bool on_gpu_;
  std::shared_ptr<char> data_;
};

}  // namespace
}  // namespace nanhound

int main(int argc, char** argv) {
  if (argc > 2 || (argc == 2 && std::string(argv[1]) != "cpu")) {
    std::fputs("usage: scan_bench [cpu]\n", stderr);
    return 2;
  }
  if (argc == 1) {
    auto scanner = nanhound::MakeCudaScanner(0);
    if (scanner.ok()) {
      nanhound::Bench(*std::move(scanner), /*on_gpu=*/true).Run();
      return 0;
    }
    absl::FPrintF(stderr, "scan_bench: %s\n", scanner.status().message());
  }
  nanhound::Bench(nanhound::MakeCpuScanner(), /*on_gpu=*/false).Run();
  return 0;
}
