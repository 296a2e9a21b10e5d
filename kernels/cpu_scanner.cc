#include <algorithm>
#include <cstring>
#include <mutex>
#include <utility>

#include "kernels/cpu_tally.h"
#include "kernels/layout.h"
#include "kernels/scanner.h"

namespace nanhound {
namespace {

// What one thread takes at a time. Less than two is not worth waking another.
constexpr int64_t kPieceBytes = 256 << 10;

template <typename Answer>
class Finished final : public Pending<Answer> {
 public:
  Finished(Answer answer, int delay_polls)
      : answer_(std::move(answer)), polls_left_(delay_polls) {}

  bool Ready() override {
    if (polls_left_ <= 0) return true;
    --polls_left_;
    return false;
  }

  absl::Status Wait(absl::Duration /*patience*/) override {
    polls_left_ = 0;
    return absl::OkStatus();
  }

  const Answer& answer() override { return answer_; }

 private:
  Answer answer_;
  int polls_left_;
};

// Steps through the offsets of strided dimensions, in row-major order.
class Odometer {
 public:
  Odometer(const Dims& dims, int64_t position)
      : dims_(dims), indices_(dims.size()) {
    for (size_t d = dims.size(); d-- > 0;) {
      indices_[d] = position % dims[d].size;
      position /= dims[d].size;
      offset_ += indices_[d] * dims[d].stride;
    }
  }

  int64_t offset() const { return offset_; }

  void Advance() {
    for (size_t d = dims_.size(); d-- > 0;) {
      offset_ += dims_[d].stride;
      if (++indices_[d] < dims_[d].size) return;
      offset_ -= dims_[d].size * dims_[d].stride;
      indices_[d] = 0;
    }
  }

 private:
  absl::Span<const Dim> dims_;
  absl::InlinedVector<int64_t, 8> indices_;
  int64_t offset_ = 0;
};

// Elements [begin, end) of a layout that is not empty.
Tally TallyRange(const ScanLayout& layout, int64_t begin, int64_t end) {
  const RowTallier tally_row = FastestRowTallier(layout.rule.format);
  const int64_t element_bytes = ElementBytes(layout.rule.format);
  Tally tally = {};
  Odometer row(layout.rows, begin / layout.row_elements);
  for (int64_t skip = begin % layout.row_elements; begin < end; skip = 0) {
    const int64_t count = std::min(layout.row_elements - skip, end - begin);
    const char* data = layout.data + row.offset() + skip * element_bytes;
    tally.Merge(tally_row(data, count));
    if (layout.rule.wants_squares)
      tally.squares += SumOfSquares(layout.rule.format, data, count);
    begin += count;
    row.Advance();
  }
  return tally;
}

int64_t IndexAt(const IndexItem& item, int64_t offset) {
  // Indices in a mapped file need not be aligned.
  const auto load = [&](auto index) -> int64_t {
    std::memcpy(&index,
                static_cast<const char*>(item.data) + offset * sizeof(index),
                sizeof(index));
    return index;
  };
  return item.is_int64 ? load(int64_t{}) : load(int32_t{});
}

std::vector<int64_t> KeepIndices(const IndexItem& item,
                                 const IndexLayout& layout) {
  std::vector<int64_t> indices(layout.count <= kMaxKeptIndices ? layout.count
                                                               : 0);
  Odometer at(layout.dims, 0);
  for (int64_t& index : indices) {
    index = IndexAt(item, at.offset());
    at.Advance();
  }
  return indices;
}

std::optional<BadIndex> FindBadIndex(const IndexItem& item,
                                     const IndexLayout& layout) {
  Odometer at(layout.dims, 0);
  for (int64_t position = 0; position < layout.count; ++position) {
    const int64_t value = IndexAt(item, at.offset());
    if ((value < item.low || value >= item.high) && value != item.ignored) {
      return BadIndex{value, position, KeepIndices(item, layout)};
    }
    at.Advance();
  }
  return std::nullopt;
}

class CpuScanner final : public Scanner {
 public:
  explicit CpuScanner(CpuScannerOptions options)
      : options_(std::move(options)) {}

  absl::StatusOr<std::unique_ptr<PendingScan>> Scan(
      absl::Span<const ScanItem> items, Stream /*stream*/) override {
    std::vector<Census> censuses;
    censuses.reserve(items.size());
    for (const ScanItem& item : items) {
      const absl::StatusOr<ScanLayout> layout = LayOut(item);
      if (!layout.ok()) return layout.status();
      censuses.push_back(layout->rule.Apply(TallyAll(*layout)));
    }
    return Finish(std::move(censuses));
  }

  absl::Status Copy(absl::Span<const CopyItem> items,
                    Stream /*stream*/) override {
    for (const CopyItem& item : items) {
      ForPieces(item.bytes, kPieceBytes, [&](int64_t begin, int64_t end) {
        std::memcpy(static_cast<char*>(item.to) + begin,
                    static_cast<const char*>(item.from) + begin, end - begin);
      });
    }
    return absl::OkStatus();
  }

  absl::Status CopyRows(const RowsItem& item, Stream /*stream*/) override {
    const uint64_t bytes = item.row_bytes;
    ForPieces(item.count, kPieceBytes / (bytes + 1) + 1,
              [&](int64_t begin, int64_t end) {
                for (int64_t i = begin; i < end; ++i) {
                  std::memcpy(static_cast<char*>(item.to) + i * bytes,
                              static_cast<const char*>(item.from) +
                                  item.rows[i] * bytes,
                              bytes);
                }
              });
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<PendingIndexCheck>> CheckIndices(
      const IndexItem& item, Stream /*stream*/) override {
    const absl::StatusOr<IndexLayout> layout = LayOut(item);
    if (!layout.ok()) return layout.status();
    return Finish(FindBadIndex(item, *layout));
  }

 private:
  template <typename Answer>
  std::unique_ptr<Pending<Answer>> Finish(Answer answer) const {
    return std::make_unique<Finished<Answer>>(std::move(answer),
                                              options_.delay_polls);
  }

  // Calls `body` on ranges that are not empty and cover [0, count).
  template <typename Body>
  void ForPieces(int64_t count, int64_t piece, const Body& body) const {
    if (count == 0) return;
    if (!options_.parallel_for || count < 2 * piece) return body(0, count);
    options_.parallel_for((count + piece - 1) / piece,
                          [&](int64_t first, int64_t last) {
                            if (first == last) return;
                            body(first * piece, std::min(last * piece, count));
                          });
  }

  Tally TallyAll(const ScanLayout& layout) const {
    Tally total = {};
    std::mutex mutex;
    ForPieces(layout.rule.elements,
              kPieceBytes / ElementBytes(layout.rule.format),
              [&](int64_t begin, int64_t end) {
                const Tally tally = TallyRange(layout, begin, end);
                const std::lock_guard lock(mutex);
                total.Merge(tally);
              });
    return total;
  }

  CpuScannerOptions options_;
};

}  // namespace

std::unique_ptr<Scanner> MakeCpuScanner(CpuScannerOptions options) {
  return std::make_unique<CpuScanner>(std::move(options));
}

}  // namespace nanhound
