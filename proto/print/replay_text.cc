#include "proto/print/replay_text.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "proto/base/text.h"
#include "proto/names.h"
#include "proto/print/phrases.h"

namespace nanhound {
namespace {

using Cells = std::vector<std::string>;

std::string OperandsText(
    const google::protobuf::RepeatedPtrField<pb::Element::Operand>& operands) {
  return absl::StrJoin(
      operands, ", ", [](std::string* out, const auto& operand) {
        absl::StrAppend(out, operand.name(), " ", Number(operand.value()));
      });
}

std::string FaultsText(const pb::OpResult& result) {
  if (result.has_error()) return "raises";
  std::vector<std::string> parts;
  const auto add = [&](uint64_t count, absl::string_view what) {
    if (count > 0) parts.push_back(absl::StrCat(count, " ", what));
  };
  add(result.census().nan(), "NaN");
  add(result.census().pos_inf(), "+inf");
  add(result.census().neg_inf(), "-inf");
  add(result.flushed_to_zero(), "flushed");
  return absl::StrJoin(parts, ", ");
}

// Its largest magnitude, its error and its faults.
Cells ResultCells(const pb::OpResult& result) {
  const pb::Census& census = result.census();
  const bool is_float = absl::StrContains(result.dtype(), "float") ||
                        absl::StrContains(result.dtype(), "complex");
  if (!is_float || (census.max_abs() == 0 && !WorstValue(census).empty())) {
    return {"", "", FaultsText(result)};
  }
  return {Number(census.max_abs(), 5),
          result.run() == "fp32" ? "" : Number(result.relative_error(), 2),
          FaultsText(result)};
}

// Inside a library, the module's name says more than a line of the library.
std::string ShortPlace(const pb::Site& site) {
  constexpr size_t kWidth = 28;
  const bool by_module = !site.frame().user() && !site.module().empty();
  std::string place =
      by_module ? Printable(site.module()) : Place(site.source());
  if (place.size() <= kWidth) return place;
  return "..." + ValidUtf8(place.substr(place.size() - kWidth + 3));
}

Cells RowCells(const pb::Replay& replay, int index) {
  const pb::Replay::Row& row = replay.rows(index);
  std::string name = ShortOp(row.site().op());
  if (row.site().phase() == pb::BACKWARD) name += " (backward)";
  Cells cells = {absl::StrCat(index), name, ShortPlace(row.site())};
  for (const std::string& run : replay.runs()) {
    const pb::OpResult& result = ResultOfRun(row, run);
    cells.emplace_back("|");
    // The other runs are named after their dtypes.
    if (run == "recorded") cells.push_back(result.dtype());
    for (std::string& cell : ResultCells(result)) {
      cells.push_back(std::move(cell));
    }
  }
  if (const auto marks = MarksOfRow(replay, index); !marks.empty()) {
    cells.push_back("<- " + absl::StrJoin(marks, ", "));
  }
  return cells;
}

std::string OpTable(const pb::Replay& replay) {
  Cells head = {"#", "op", "where"};
  for (const std::string& run : replay.runs()) {
    head.emplace_back("|");
    if (run == "recorded") head.push_back(run);
    head.insert(head.end(), {run == "recorded" ? "largest" : run + " largest",
                             run == "fp32" ? "" : "error", ""});
  }
  std::vector<Cells> rows = {head};
  const std::vector<bool> shown = RowsToShow(replay, /*reach=*/5);
  int hidden = 0;
  for (int index = 0; index < replay.rows_size(); ++index) {
    if (!shown[index]) {
      ++hidden;
      continue;
    }
    if (hidden > 0) {
      rows.push_back({absl::StrCat("... ", hidden, " more, listed by --json")});
    }
    hidden = 0;
    rows.push_back(RowCells(replay, index));
  }
  std::string text;
  for (const std::string& line : Columns(rows)) {
    absl::StrAppend(&text, "  ", line, "\n");
  }
  return text;
}

std::string OriginAloneText(const pb::OriginAlone& alone) {
  if (!alone.skipped().empty()) {
    return Labelled("", WrapSentence(absl::StrCat(
                            "It was not run alone: ", alone.skipped(), ".")));
  }
  if (alone.compared().empty()) return "";
  const std::string sentence = absl::StrFormat(
      "Run alone on its saved inputs, %s and fp32 diverge in %d of %d "
      "elements%s",
      alone.compared() == "recorded" && !alone.results().empty()
          ? alone.results(0).dtype()
          : alone.compared(),
      alone.diverging(), alone.elements(),
      alone.examples().empty() ? "."
      : alone.diverging() > 0  ? ":"
                               : ". Non-finite in both:");
  std::vector<Cells> rows;
  for (const pb::OriginAlone::Example& example : alone.examples()) {
    rows.push_back({Brackets(example.index()), OperandsText(example.inputs()),
                    "->", OperandsText(example.results()),
                    std::isfinite(example.error())
                        ? "error " + Number(example.error(), 3)
                        : ""});
  }
  return Labelled("", WrapSentence(sentence)) + Labelled("", Columns(rows));
}

}  // namespace

std::vector<std::string> MarksOfRow(const pb::Replay& replay, int index) {
  std::vector<std::string> marks;
  if (std::cmp_equal(index, replay.origin())) marks.emplace_back("origin");
  if (replay.has_divergence() && std::cmp_equal(index, replay.divergence())) {
    marks.emplace_back("divergence");
  }
  return marks;
}

std::vector<bool> RowsToShow(const pb::Replay& replay, int reach) {
  const int rows = replay.rows_size();
  std::vector<bool> shown(rows, rows <= 6 * reach);
  for (int index = 0; index < rows; ++index) {
    if (index >= rows - 2) shown[index] = true;
    if (MarksOfRow(replay, index).empty()) continue;
    std::fill(shown.begin() + std::max(index - reach, 0),
              shown.begin() + std::min(index + reach + 1, rows), true);
  }
  return shown;
}

const pb::OpResult& ResultOfRun(const pb::Replay::Row& row,
                                const std::string& run) {
  for (const pb::OpResult& result : row.results()) {
    if (result.run() == run) return result;
  }
  return pb::OpResult::default_instance();
}

std::string ReplayText(const pb::Replay& replay) {
  const pb::Site& origin =
      replay.rows(static_cast<int>(replay.origin())).site();
  std::string text = absl::StrCat(
      "nanhound: replayed ", Count(replay.rows_size(), "op"), " on ",
      Printable(replay.device()), ". The fault ",
      replay.reproduced() ? "reproduces" : "does not reproduce as recorded",
      ".\n\n",
      Labelled("origin", WrapSentence(absl::StrCat(origin.op(), " at ",
                                                   FullPlace(origin)))),
      OriginAloneText(replay.origin_alone()), "\n", OpTable(replay), "\n");
  if (replay.device_differs()) {
    text += Labelled(
        "device",
        {"The device differs from the recorded one, and so may rounding."});
  }
  absl::StrAppend(
      &text, Labelled("cut", WrapSentences(replay.cuts())),
      Labelled("note", WrapSentences(replay.notes())),
      Labelled("verdict", WrapSentence(absl::StrCat(replay.verdict(), ". ",
                                                    replay.reason()))));
  for (const pb::Remedy& remedy : replay.remedies()) {
    text += Labelled("remedy", WrapSentence(remedy.text()));
  }
  if (replay.has_divergence()) {
    absl::StrAppend(
        &text,
        Labelled("bf16",
                 {replay.bf16_suffices() ? "would do" : "would not do"}),
        Labelled("next",
                 {"`nanhound bisect` finds the fewest sites to run in fp32"}));
  }
  return text;
}

}  // namespace nanhound
