#include <algorithm>
#include <cmath>
#include <complex>
#include <cstdint>
#include <variant>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/print/phrases.h"
#include "proto/run/run.h"
#include "tools/cli/report/html/figures.h"
#include "tools/cli/report/html/markup.h"
#include "tools/cli/report/tensor_part.h"
#include "tools/cli/tensors/saved_tensors.h"
#include "tools/cli/tensors/tensor_values.h"

namespace nanhound {
namespace {

// In order of precedence within a cell.
enum class Cell : uint8_t { kFinite, kInf, kNan };

Cell Classify(const Value& value) {
  std::complex<double> number;
  if (const auto* real = std::get_if<double>(&value)) number = *real;
  if (const auto* both = std::get_if<std::complex<double>>(&value)) {
    number = *both;
  }
  if (std::isnan(number.real()) || std::isnan(number.imag())) return Cell::kNan;
  return std::isinf(number.real()) || std::isinf(number.imag()) ? Cell::kInf
                                                                : Cell::kFinite;
}

// The last dimension runs across, and all others down.
std::string Draw(const SavedTensor& saved, const TensorValues& values,
                 absl::string_view role) {
  constexpr size_t kMaxColumns = 64;
  constexpr size_t kMaxRows = 32;
  const std::vector<int64_t> sizes = StoredSizes(saved.tensor);
  const size_t width = sizes.empty() ? 1 : sizes.back();
  const size_t height = values.size() / width;
  const size_t across = (width + kMaxColumns - 1) / kMaxColumns;
  const size_t down = (height + kMaxRows - 1) / kMaxRows;
  const size_t columns = (width + across - 1) / across;
  const size_t rows = (height + down - 1) / down;
  std::vector<Cell> cells(rows * columns, Cell::kFinite);
  uint64_t bad = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    const Cell kind = Classify(values[i]);
    if (kind == Cell::kFinite) continue;
    ++bad;
    Cell& cell = cells[i / width / down * columns + i % width / across];
    cell = std::max(cell, kind);
  }
  if (bad == 0) return "";

  const size_t cell_width = std::min<size_t>(448 / columns, 28);
  const size_t cell_height = std::min<size_t>(192 / rows, cell_width);
  std::string svg = absl::StrFormat(
      R"(<svg role="img" aria-label="Map of non-finite elements" width="%d" height="%d">)",
      columns * cell_width, rows * cell_height);
  for (size_t i = 0; i < cells.size(); ++i) {
    constexpr const char* kClasses[] = {"fine", "inf", "nan"};
    absl::StrAppendFormat(
        &svg, R"(<rect class="%s" x="%d" y="%d" width="%d" height="%d"/>)",
        kClasses[static_cast<int>(cells[i])], i % columns * cell_width,
        i / columns * cell_height, cell_width - 1, cell_height - 1);
  }
  const TensorPart part(saved.tensor);
  const std::string caption = absl::StrCat(
      " ", bad, " of ", Count(values.size(), "element"), " in ", role, " ",
      saved.name, ", ",
      part.is_partial() ? absl::StrCat("the saved part ", part.Ranges(), " of ",
                                       Brackets(part.whole_sizes()))
                        : Brackets(sizes),
      ". The last dimension runs across",
      across * down == 1
          ? "."
          : absl::StrCat("; a cell is ", down, " × ", across, " elements."));
  return absl::StrCat(
      svg, "</svg>",
      Around("p",
             absl::StrCat(Tag("span", "■ Inf", "inf"), " ",
                          Tag("span", "■ NaN", "nan"), " ", Escape(caption)),
             "note"));
}

}  // namespace

std::string BadElementMap(const RunFinding& found) {
  const pb::Op* op = OriginOp(found.finding);
  if (op == nullptr) return "";
  const bool input = found.finding.kind() == pb::KIND_BAD_INPUT;
  for (const SavedTensor& saved :
       input ? InputTensors(*op) : OutputTensors(*op)) {
    if (saved.tensor.blob() == 0 ||
        (saved.tensor.has_census() &&
         WorstValue(saved.tensor.census()).empty())) {
      continue;
    }
    const auto values = TensorValues::Read(*found.trace, saved.tensor);
    if (!values.ok()) {
      return Tag("p",
                 absl::StrCat("The tensor cannot be read: ",
                              values.status().message()),
                 "note");
    }
    if (values->size() > 0) {
      return Draw(saved, *values, input ? "input" : "output");
    }
  }
  return "";
}

}  // namespace nanhound
