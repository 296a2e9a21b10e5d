#include "tracer/finding/table_rows.h"

#include <exception>
#include <set>

#include "tracer/tape/restore.h"

namespace nanhound {
namespace {

// A table is large if the budget would not hold this many of it.
constexpr int64_t kLargeTablesPerBudget = 32;
// Each run of rows is a record of its own, of about this size.
constexpr int64_t kBytesPerRun = 128;
constexpr int64_t kMaxRuns = 16384;

bool LooksUpInLargeTable(const OpDims& dims, int64_t budget) {
  return dims.lookup() &&
         dims.inputs()[0]->bytes() > budget / kLargeTablesPerBudget;
}

}  // namespace

bool CopiesFromLargeTable(const Op& op, const OpDims& dims, int64_t budget) {
  if (!LooksUpInLargeTable(dims, budget) || !op.kind()->moves_data) {
    return false;
  }
  const Operand& table = *dims.inputs()[0];
  bool computed = false;
  ForEachWrite(*table.value, [&](const Value& write) {
    computed |= write.step >= op.context.step && !write.producer.expired();
  });
  return !computed && op.written_bytes < table.bytes();
}

std::optional<int64_t> BytesOfRowsRead(const OpDims& dims,
                                       const LabelRanges& ranges,
                                       int64_t budget) {
  const std::optional<Lookup>& lookup = dims.lookup();
  if (!lookup || !LooksUpInLargeTable(dims, budget)) return std::nullopt;
  const Operand& table = *dims.inputs()[0];
  const Operand& indices = *dims.inputs()[lookup->indices];
  if (!indices.value) return std::nullopt;
  const int64_t rows =
      RegionOf(indices, dims.BoxOf(indices, ranges)).elements();
  Box row = dims.BoxOf(table, ranges);
  row[lookup->dim] = {0, 1};
  const int64_t bytes = rows * (RegionOf(table, row).bytes() + kBytesPerRun);
  if (rows > kMaxRuns || bytes >= table.bytes()) return std::nullopt;
  return bytes;
}

std::vector<Box> RowsRead(const OpDims& dims, const SliceChoice& choice) {
  const std::optional<Lookup>& lookup = dims.lookup();
  if (!lookup) return {};
  const Box whole = choice.BoxOf(*dims.inputs()[0]);
  const int64_t dim = lookup->dim;
  const Operand& operand = *dims.inputs()[lookup->indices];
  const absl::StatusOr<at::Tensor> restored =
      Restore(Narrow(operand, choice.BoxOf(operand)));
  if (!restored.ok()) return {};
  std::set<int64_t> rows;
  try {
    const at::Tensor indices = restored->to(at::kCPU, at::kLong).contiguous();
    const int64_t size = whole[dim].size();
    for (const int64_t index :
         c10::IntArrayRef(indices.const_data_ptr<int64_t>(), indices.numel())) {
      if (index >= -size && index < size) rows.insert((index + size) % size);
    }
  } catch (const std::exception&) {
    return {};
  }
  std::vector<Box> runs;
  for (const int64_t row : rows) {
    if (runs.empty() || runs.back()[dim].end != row) {
      runs.push_back(whole);
      runs.back()[dim].begin = row;
    }
    runs.back()[dim].end = row + 1;
  }
  return runs;
}

}  // namespace nanhound
