#ifndef NANHOUND_PROTO_PRINT_PHRASES_H_
#define NANHOUND_PROTO_PRINT_PHRASES_H_

// The words that every report shares. The results may hold text from a trace,
// so whoever prints them passes them through Printable().

#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "proto/trace.pb.h"

namespace nanhound {

// "85264", "1e-08", "NaN", "+inf".
std::string Number(double value, int digits = 6);

// "1 op", "2 ops".
std::string Count(uint64_t count, absl::string_view noun);

// "[4, 8, 64]".
std::string Brackets(absl::Span<const int64_t> numbers);

// The worst that a census holds: "NaN", "+inf", "-inf" or "±inf"; else "".
std::string WorstValue(const pb::Census& census);

// "fp16" for "float16".
std::string ShortDtype(absl::string_view dtype);

// "mul" for "aten::mul"; other namespaces stay.
std::string ShortOp(absl::string_view op);

// "aten::mul in model.layers.2.mlp (LlamaMLP)".
std::string OpInModule(const pb::Site& site);

// The user's line if the site has one, else the innermost: "train.py:21".
std::string SitePlace(const pb::Site& site);

// "aten::mul in model.layers.2.mlp (LlamaMLP) at train.py:21".
std::string OpAtPlace(const pb::Site& site);

// "aten::mul at train.py:21", with the user's own line. Printable.
std::string OpAtLine(const pb::Site& site);

// "norm.py:12 in blocks.0.norm (called from train.py:30)". Printable.
std::string FullPlace(const pb::Site& site);

// "train.py:21  scores = q @ k".
std::string FrameLine(const pb::Frame& frame);

// `word`, quoted if a shell would not read it as it is.
std::string ShellWord(absl::string_view word);

// How a command line names a finding of a run: " --finding 2 out".
std::string FindingWords(int number, const std::vector<std::string>& paths);

// `items` with `separator` between them, in lines that suit a terminal.
std::vector<std::string> Wrap(const std::vector<std::string>& items,
                              absl::string_view separator);
std::vector<std::string> WrapSentence(absl::string_view sentence);

// Each sentence starts a line.
template <typename Sentences>
std::vector<std::string> WrapSentences(const Sentences& sentences) {
  std::vector<std::string> lines;
  for (const std::string& sentence : sentences) {
    for (const std::string& line : WrapSentence(sentence))
      lines.push_back(line);
  }
  return lines;
}

// Printable and indented, with `label` in the margin of the first line.
std::string Labelled(absl::string_view label,
                     const std::vector<std::string>& lines);

// Printable lines in which the cells of each column start at the same place.
// A column of empty cells takes no room.
std::vector<std::string> Columns(
    const std::vector<std::vector<std::string>>& rows);

}  // namespace nanhound

#endif  // NANHOUND_PROTO_PRINT_PHRASES_H_
