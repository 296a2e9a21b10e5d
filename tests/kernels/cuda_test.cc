#include <cuda_runtime_api.h>

#include <chrono>
#include <cstdlib>
#include <future>
#include <iostream>
#include <memory>
#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/kernels/failing_kernel.h"
#include "tests/kernels/reference.h"
#include "tests/kernels/scanner_fixture.h"

namespace nanhound {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::HasSubstr;
using ::testing::Optional;

class OwnStream {
 public:
  OwnStream() {
    EXPECT_EQ(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking),
              cudaSuccess);
  }
  ~OwnStream() { cudaStreamDestroy(stream_); }

  cudaStream_t get() const { return stream_; }

 private:
  cudaStream_t stream_ = nullptr;
};

// Holds back a stream's later work for as long as it lives. It gives up in the
// end, so that a call that wrongly waits fails its test instead of hanging.
class Hold {
 public:
  explicit Hold(cudaStream_t stream) {
    const auto wait = [](void* argument) {
      const std::unique_ptr<std::future<void>> released(
          static_cast<std::future<void>*>(argument));
      released->wait_for(std::chrono::seconds(20));
    };
    EXPECT_EQ(cudaLaunchHostFunc(stream, wait,
                                 new std::future(release_.get_future())),
              cudaSuccess);
  }
  ~Hold() { release_.set_value(); }

 private:
  std::promise<void> release_;
};

class CudaScannerTest : public testing::Test {
 protected:
  void SetUp() override {
    if (const std::string why = WhyNoGpu(); !why.empty()) GTEST_SKIP() << why;
    auto scanner = MakeCudaScanner(0);
    ASSERT_TRUE(scanner.ok()) << scanner.status();
    scanner_ = *std::move(scanner);
    nans_ =
        std::make_unique<Buffer>(Backend::kCuda, std::string(1 << 20, '\xff'));
  }

  ScanItem Nans(int64_t count) const {
    return {nans_->data(), Format::kFloat16, {{count, 1}}};
  }

  std::unique_ptr<PendingScan> ScanNans(int64_t count, cudaStream_t stream) {
    return scanner_->Scan({Nans(count)}, stream).value();
  }

  static void ExpectNans(PendingScan& pending, uint64_t count) {
    ASSERT_EQ(pending.Wait(kPatience), absl::OkStatus());
    EXPECT_THAT(pending.answer(), ElementsAre(Census{.nan = count}));
  }

  void OutliveAnAssert();

  std::unique_ptr<Scanner> scanner_;
  std::unique_ptr<Buffer> nans_;
};

TEST_F(CudaScannerTest, KeepsScansOnSeveralStreamsApart) {
  const OwnStream streams[4];
  std::vector<std::unique_ptr<PendingScan>> scans(64);
  for (int i = 0; i < 64; ++i) {
    scans[i] = ScanNans(500'000 + i, streams[i % 4].get());
  }
  for (int i = 0; i < 64; ++i) ExpectNans(*scans[i], 500'000 + i);
}

TEST_F(CudaScannerTest, AnswersOnlyOnceAHeldStreamMoves) {
  const OwnStream stream;
  auto hold = std::make_unique<Hold>(stream.get());
  const auto marker = scanner_->Scan({}, stream.get()).value();
  EXPECT_FALSE(marker->Ready());
  EXPECT_EQ(marker->Wait(absl::Milliseconds(5)).code(),
            absl::StatusCode::kDeadlineExceeded);
  EXPECT_EQ(cudaPeekAtLastError(), cudaSuccess);
  hold.reset();
  EXPECT_EQ(marker->Wait(kPatience), absl::OkStatus());
}

TEST_F(CudaScannerTest, DoesNotReuseTheSlotOfAScanDroppedOnAHeldStream) {
  const OwnStream stream;
  auto hold = std::make_unique<Hold>(stream.get());
  ScanNans(7, stream.get()).reset();
  cudaEvent_t dropped_scan_ran = nullptr;
  ASSERT_EQ(cudaEventCreate(&dropped_scan_ran), cudaSuccess);
  ASSERT_EQ(cudaEventRecord(dropped_scan_ran, stream.get()), cudaSuccess);
  auto second_hold = std::make_unique<Hold>(stream.get());
  const auto scan = ScanNans(500'000, stream.get());
  hold.reset();
  EXPECT_EQ(cudaEventSynchronize(dropped_scan_ran), cudaSuccess);
  EXPECT_FALSE(scan->Ready());
  second_hold.reset();
  cudaEventDestroy(dropped_scan_ran);
  ExpectNans(*scan, 500'000);
}

TEST_F(CudaScannerTest, MayBeDestroyedWithWorkOnAHeldStream) {
  const OwnStream stream;
  auto hold = std::make_unique<Hold>(stream.get());
  ScanNans(7, stream.get()).reset();
  scanner_.reset();
  hold.reset();
  EXPECT_EQ(cudaStreamSynchronize(stream.get()), cudaSuccess);
}

TEST_F(CudaScannerTest, LeavesTheHostsErrorInPlace) {
  ASSERT_EQ(cudaSetDevice(1000), cudaErrorInvalidDevice);
  ExpectNans(*ScanNans(7, nullptr), 7);
  EXPECT_EQ(cudaGetLastError(), cudaErrorInvalidDevice);
}

TEST_F(CudaScannerTest, WorksOnAThreadThatNeverUsedCuda) {
  std::async(std::launch::async, [&] {
    ExpectNans(*ScanNans(7, nullptr), 7);
  }).get();
}

TEST_F(CudaScannerTest, StaysOutOfAGraphCapture) {
  const OwnStream stream;
  const auto before = ScanNans(7, stream.get());
  ASSERT_EQ(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal),
            cudaSuccess);
  EXPECT_EQ(scanner_->Scan({Nans(7)}, stream.get()).status().code(),
            absl::StatusCode::kFailedPrecondition);
  ExpectNans(*before, 7);
  cudaGraph_t graph = nullptr;
  ASSERT_EQ(cudaStreamEndCapture(stream.get(), &graph), cudaSuccess);
  size_t nodes = 1;
  EXPECT_EQ(cudaGraphGetNodes(graph, nullptr, &nodes), cudaSuccess);
  EXPECT_EQ(nodes, 0);
  cudaGraphDestroy(graph);
}

void CudaScannerTest::OutliveAnAssert() {
  const OwnStream stream;
  const Buffer indices(Backend::kCuda, BytesOf<int64_t>({3, 12, 4}));
  LoadFailingKernel();
  auto hold = std::make_unique<Hold>(stream.get());
  auto scan = ScanNans(7, stream.get());
  auto check =
      scanner_
          ->CheckIndices({indices.data(), true, {{3, 1}}, 0, 10}, stream.get())
          .value();
  LaunchFailingKernel(stream.get());
  auto too_late = ScanNans(7, stream.get());
  hold.reset();

  const absl::Status status = too_late->Wait(absl::Seconds(60));
  EXPECT_EQ(status.code(), absl::StatusCode::kAborted);
  EXPECT_THAT(std::string(status.message()), HasSubstr("assert"));
  EXPECT_EQ(cudaStreamSynchronize(stream.get()), cudaErrorAssert);
  EXPECT_TRUE(scan->Ready());
  ExpectNans(*scan, 7);
  EXPECT_TRUE(check->Ready());
  EXPECT_THAT(check->answer(),
              Optional(FieldsAre(12, 1, ElementsAre(3, 12, 4))));
  EXPECT_EQ(scanner_->Scan({Nans(7)}, stream.get()).status().code(),
            absl::StatusCode::kAborted);
}

// The child's failures reach the parent only through stderr.
[[noreturn]] void ExitWithTheResult() {
  const testing::TestResult& result =
      *testing::UnitTest::GetInstance()->current_test_info()->result();
  for (int i = 0; i < result.total_part_count(); ++i) {
    std::cerr << result.GetTestPartResult(i);
  }
  std::exit(result.Failed() ? 1 : 0);
}

TEST_F(CudaScannerTest, EarlierAnswersSurviveADeviceSideAssert) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(
      {
        auto idle = MakeCudaScanner(0).value();
        OutliveAnAssert();
        scanner_.reset();
        idle.reset();
        ExitWithTheResult();
      },
      testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace nanhound
