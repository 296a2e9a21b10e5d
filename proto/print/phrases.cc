#include "proto/print/phrases.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "proto/base/text.h"
#include "proto/names.h"

namespace nanhound {
namespace {

size_t Width(absl::string_view utf8) {
  return std::count_if(utf8.begin(), utf8.end(),
                       [](char byte) { return (byte & 0xC0) != 0x80; });
}

}  // namespace

std::string Number(double value, int digits) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value > 0 ? "+inf" : "-inf";
  return absl::StrFormat("%.*g", digits, value);
}

std::string Count(uint64_t count, absl::string_view noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

std::string FindingWords(int number, const std::vector<std::string>& paths) {
  std::string words = number == 0 ? "" : absl::StrCat(" --finding ", number);
  for (const std::string& path : paths)
    absl::StrAppend(&words, " ", ShellWord(path));
  return words;
}

std::string Brackets(absl::Span<const int64_t> numbers) {
  return absl::StrCat("[", absl::StrJoin(numbers, ", "), "]");
}

std::string WorstValue(const pb::Census& census) {
  if (census.nan() > 0) return "NaN";
  if (census.pos_inf() > 0) return census.neg_inf() > 0 ? "±inf" : "+inf";
  return census.neg_inf() > 0 ? "-inf" : "";
}

std::string ShortDtype(absl::string_view dtype) {
  return absl::StrReplaceAll(dtype, {{"bfloat", "bf"}, {"float", "fp"}});
}

std::string ShortOp(absl::string_view op) {
  return std::string(absl::StripPrefix(op, "aten::"));
}

std::string OpInModule(const pb::Site& site) {
  std::string text = site.op().empty() ? "an unnamed op" : site.op();
  if (!site.module().empty()) {
    absl::StrAppend(&text, " in ", site.module());
    if (!site.module_type().empty()) {
      absl::StrAppend(&text, " (", site.module_type(), ")");
    }
  } else if (!site.module_type().empty()) {
    absl::StrAppend(&text, " in ", site.module_type());
  }
  return text;
}

std::string SitePlace(const pb::Site& site) {
  return Place(site.source().file().empty() ? site.frame() : site.source());
}

std::string OpAtPlace(const pb::Site& site) {
  const std::string place = SitePlace(site);
  return absl::StrCat(OpInModule(site), place.empty() ? "" : " at ", place);
}

std::string OpAtLine(const pb::Site& site) {
  const std::string place = Place(site.source());
  return absl::StrCat(Printable(site.op()), place.empty() ? "" : " at ", place);
}

std::string FullPlace(const pb::Site& site) {
  const std::string frame = Place(site.frame());
  const std::string source = Place(site.source());
  std::string place = frame.empty() ? source : frame;
  if (place.empty()) place = "an unknown line";
  if (!site.module().empty()) {
    absl::StrAppend(&place, " in ", Printable(site.module()));
  }
  if (!frame.empty() && !source.empty() && frame != source) {
    absl::StrAppend(&place, " (called from ", source, ")");
  }
  return place;
}

std::string FrameLine(const pb::Frame& frame) {
  const absl::string_view text = absl::StripAsciiWhitespace(frame.text());
  return absl::StrCat(Place(frame), text.empty() ? "" : "  ", text);
}

std::string ShellWord(absl::string_view word) {
  const bool plain = std::all_of(word.begin(), word.end(), [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("_-+./:=,@", c);
  });
  if (plain && !word.empty()) return absl::StrCat(word);
  return absl::StrCat("'", absl::StrReplaceAll(word, {{"'", "'\\''"}}), "'");
}

std::vector<std::string> Wrap(const std::vector<std::string>& items,
                              absl::string_view separator) {
  constexpr size_t kLineWidth = 88;
  std::vector<std::string> lines;
  for (const std::string& item : items) {
    if (lines.empty()) {
      lines.push_back(item);
    } else if (lines.back().size() + item.size() < kLineWidth) {
      absl::StrAppend(&lines.back(), separator, item);
    } else {
      absl::StrAppend(&lines.back(), absl::StripAsciiWhitespace(separator));
      lines.push_back(item);
    }
  }
  return lines;
}

std::vector<std::string> WrapSentence(absl::string_view sentence) {
  return Wrap(absl::StrSplit(sentence, ' ', absl::SkipEmpty()), " ");
}

std::string Labelled(absl::string_view label,
                     const std::vector<std::string>& lines) {
  std::string text;
  for (const std::string& line : lines) {
    absl::StrAppendFormat(&text, "  %-8s %s\n", label, Printable(line));
    label = "";
  }
  return text;
}

std::vector<std::string> Columns(
    const std::vector<std::vector<std::string>>& rows) {
  // One long cell must not pad every other row.
  constexpr size_t kWidestColumn = 60;
  std::vector<size_t> widths;
  for (const std::vector<std::string>& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i + 1 < row.size(); ++i) {
      widths[i] =
          std::clamp(Width(Printable(row[i])), widths[i], kWidestColumn);
    }
  }
  std::vector<std::string> lines;
  for (const std::vector<std::string>& row : rows) {
    std::string& line = lines.emplace_back();
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string cell = Printable(row[i]);
      if (cell.empty() && widths[i] == 0) continue;
      line += cell;
      line.append(widths[i] - std::min(widths[i], Width(cell)) + 2, ' ');
    }
    absl::StripTrailingAsciiWhitespace(&line);
  }
  return lines;
}

}  // namespace nanhound
