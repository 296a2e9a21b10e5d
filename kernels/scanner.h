#ifndef NANHOUND_KERNELS_SCANNER_H_
#define NANHOUND_KERNELS_SCANNER_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "kernels/format.h"  // IWYU pragma: export

namespace nanhound {

struct Census {
  uint64_t nan = 0;
  uint64_t pos_inf = 0;
  uint64_t neg_inf = 0;
  double max_abs = 0;  // The largest finite magnitude.
  double squares = 0;  // Their sum, if the item asked for it.

  bool clean() const { return (nan | pos_inf | neg_inf) == 0; }
  bool operator==(const Census&) const = default;
};

struct Dim {
  int64_t size = 0;
  int64_t stride = 0;  // In elements; not negative.

  bool operator==(const Dim&) const = default;
};

// Outermost first. No dimensions is one element.
using Dims = absl::InlinedVector<Dim, 2>;

// Memory to scan; on a GPU, aligned to its element. Any dimensions are right,
// but only a single one of stride 1, or an innermost one of stride 1, is fast.
struct ScanItem {
  const void* data = nullptr;
  Format format = Format::kFloat32;
  Dims dims;
  // As precise as a sum in float32, or in float64 for that format. It is 0 for
  // the formats of 8 bits, and of no use unless the census is clean.
  bool wants_squares = false;
};

// Any alignment; the two ranges do not overlap.
struct CopyItem {
  void* to = nullptr;
  const void* from = nullptr;
  uint64_t bytes = 0;
};

// Some rows of a dense table, to be copied one after the other.
struct RowsItem {
  // Of both addresses, and of `row_bytes`.
  static constexpr uint64_t kAlignment = 16;

  void* to = nullptr;
  const void* from = nullptr;
  const int64_t* rows = nullptr;  // On the device. Each is in the table.
  uint64_t count = 0;
  uint64_t row_bytes = 0;
};

// Indices that an op will assert on: each must be in [low, high) or `ignored`.
struct IndexItem {
  const void* data = nullptr;
  bool is_int64 = true;  // Else int32.
  Dims dims;             // The tensor's own, so that positions are row-major.
  int64_t low = 0;
  int64_t high = 0;
  std::optional<int64_t> ignored;
};

struct BadIndex {
  int64_t value = 0;
  int64_t position = 0;  // Of the first bad one.
  // Every index, row-major; empty if there were too many to keep, or if another
  // check that was in flight at the same time kept its own.
  std::vector<int64_t> indices;
};

// A cudaStream_t; null on the CPU. It must outlive any Wait() for its work.
// Work for a stream that is capturing a graph is refused.
using Stream = void*;

// Work whose answer lands in host memory. It must not outlive its Scanner, but
// may be dropped before it is ready.
template <typename Answer>
class Pending {
 public:
  virtual ~Pending() = default;

  // Only reads host memory, so it is cheap, legal during a graph capture, and
  // still right after a device-side assert.
  virtual bool Ready() = 0;

  // DeadlineExceeded after `patience`; Aborted, with the device's message, if
  // the context died first.
  virtual absl::Status Wait(absl::Duration patience) = 0;

  // Requires Ready() or a successful Wait().
  virtual const Answer& answer() = 0;
};

using PendingScan = Pending<std::vector<Census>>;
using PendingIndexCheck = Pending<std::optional<BadIndex>>;

// Queues work on one device. No call waits for the device, traps on it, changes
// the thread's current device, or leaves or clears a CUDA error that is not its
// own. The caller keeps the memory alive until the work has run. A Scanner and
// its Pendings are not thread-safe.
class Scanner {
 public:
  virtual ~Scanner() = default;

  // One census per item. Small items share a launch. With no items, it is a
  // marker that becomes ready when the stream reaches it.
  virtual absl::StatusOr<std::unique_ptr<PendingScan>> Scan(
      absl::Span<const ScanItem> items, Stream stream) = 0;

  // Small items share a launch.
  virtual absl::Status Copy(absl::Span<const CopyItem> items,
                            Stream stream) = 0;

  // These take one launch.
  virtual absl::Status CopyRows(const RowsItem& item, Stream stream) = 0;
  virtual absl::StatusOr<std::unique_ptr<PendingIndexCheck>> CheckIndices(
      const IndexItem& item, Stream stream) = 0;
};

struct CpuScannerOptions {
  // The work is done at once, but Ready() first says no this many times, so
  // that tests meet late verdicts without a GPU.
  int delay_polls = 0;
  // Calls `body(begin, end)` over all of [0, count), perhaps on several
  // threads. If empty, large items take one thread.
  std::function<void(int64_t count,
                     const std::function<void(int64_t, int64_t)>& body)>
      parallel_for;
};

std::unique_ptr<Scanner> MakeCpuScanner(CpuScannerOptions options = {});

// Unimplemented in a build without CUDA.
absl::StatusOr<std::unique_ptr<Scanner>> MakeCudaScanner(int device);

}  // namespace nanhound

#endif  // NANHOUND_KERNELS_SCANNER_H_
