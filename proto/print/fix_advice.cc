#include "proto/print/fix_advice.h"

#include <map>
#include <set>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "proto/base/text.h"
#include "proto/names.h"
#include "proto/print/phrases.h"

namespace nanhound {
namespace {

void AddOnce(std::string item, std::vector<std::string>& items) {
  if (!absl::c_linear_search(items, item)) items.push_back(std::move(item));
}

// A series of one for each number in the name.
std::vector<ModuleSeries> Readings(absl::string_view name) {
  std::vector<ModuleSeries> readings;
  for (const absl::string_view word : absl::StrSplit(name, '.')) {
    int number = 0;
    if (!absl::SimpleAtoi(word, &number) || absl::StrCat(number) != word) {
      continue;
    }
    const size_t start = word.data() - name.data();
    readings.push_back({std::string{name.substr(0, start)},
                        {number},
                        std::string{name.substr(start + word.size())}});
  }
  return readings;
}

// "0-3,7".
std::string Ranges(const std::vector<int>& numbers) {
  std::vector<std::string> ranges;
  for (size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() &&
           numbers[last + 1] - 1 == numbers[last]) {
      ++last;
    }
    ranges.push_back(absl::StrCat(numbers[first]));
    if (last > first) {
      absl::StrAppend(&ranges.back(), last == first + 1 ? "," : "-",
                      numbers[last]);
    }
  }
  return absl::StrJoin(ranges, ",");
}

// The line that a person would look up; none for a layer of torch.nn, which its
// module's name identifies better.
pb::Frame LineToShow(const pb::Site& site) {
  if (!IsTorchLine(site.frame())) return site.frame();
  return site.module().empty() && !IsTorchLine(site.source()) ? site.source()
                                                              : pb::Frame();
}

// Sites that share a line.
struct LineSites {
  std::string key;
  pb::Frame line;
  std::vector<std::string> ops;
  std::vector<std::string> modules;
  bool autocast = false;
  bool needed = false;
  bool in_library = false;  // The line only calls the code that runs the ops.
};

LineSites& AddSite(const pb::Site& site, const pb::Frame& line,
                   std::vector<LineSites>& lines) {
  const pb::Frame& named = line.file().empty() ? site.frame() : line;
  const std::string key = absl::StrCat(named.file(), ":", named.line());
  auto found = absl::c_find_if(
      lines, [&](const LineSites& other) { return other.key == key; });
  if (found == lines.end()) found = lines.insert(found, {key, line});
  const std::string op = StemOf(site.op());
  AddOnce(op == "_to_copy" ? "cast" : op, found->ops);
  if (!site.module().empty()) AddOnce(site.module(), found->modules);
  return *found;
}

std::string EditSentence(LineSites sites) {
  std::string text = sites.needed ? "At " : "Or, with no fix.py: at ";
  if (sites.line.file().empty()) {
    text += "your call into torch";
  } else {
    absl::StrAppend(&text, Place(sites.line));
    if (!sites.line.text().empty()) {
      absl::StrAppend(&text, ", `", sites.line.text(), "`");
    }
  }
  const bool casts = std::erase(sites.ops, "cast") > 0;
  const std::string ops = absl::StrJoin(sites.ops, ", ");
  if (absl::c_linear_search(sites.ops, "_scaled_mm")) {
    text +=
        ", multiply in float32, as in (a.float() * scale_a) @ (b.float() * "
        "scale_b), with no cast to fp8 before it";
  } else if (sites.in_library) {
    absl::StrAppend(&text, ", the call must compute ",
                    ops.empty() ? "its result" : ops,
                    " in float32: call .float() on the tensors that you pass, "
                    "and on the layer if it is one");
  } else if (ops.empty()) {
    text += ", keep the tensor in float32 instead of casting it";
  } else {
    absl::StrAppend(&text, ", compute ", ops,
                    " in float32: call .float() on the inputs",
                    casts ? " and drop the cast to a lower precision" : "");
  }
  if (sites.autocast) {
    text += ", inside `with torch.autocast(device_type, enabled=False):`";
  }
  return Printable(text + ".");
}

}  // namespace

bool IsTorchLine(const pb::Frame& frame) {
  return !frame.user() && absl::StrContains(frame.file(), "/torch/");
}

std::vector<ModuleSeries> InSeries(const std::vector<std::string>& modules) {
  using Around = std::pair<std::string, std::string>;
  std::map<Around, std::set<int>> numbers;
  for (const std::string& name : modules) {
    for (const ModuleSeries& one : Readings(name)) {
      numbers[{one.before, one.after}].insert(one.numbers[0]);
    }
  }
  std::vector<ModuleSeries> all;
  std::set<std::string> placed;
  for (const std::string& name : modules) {
    if (placed.contains(name)) continue;
    ModuleSeries longest = {name};
    for (ModuleSeries& series : Readings(name)) {
      series.numbers.clear();
      for (const int number : numbers[{series.before, series.after}]) {
        if (!placed.contains(
                absl::StrCat(series.before, number, series.after))) {
          series.numbers.push_back(number);
        }
      }
      if (series.numbers.size() > std::max<size_t>(1, longest.numbers.size())) {
        longest = series;
      }
    }
    placed.insert(name);
    for (const int number : longest.numbers) {
      placed.insert(absl::StrCat(longest.before, number, longest.after));
    }
    all.push_back(std::move(longest));
  }
  return all;
}

std::vector<std::string> ModulePatterns(
    const std::vector<std::string>& modules) {
  std::vector<std::string> patterns;
  for (const ModuleSeries& series : InSeries(modules)) {
    patterns.push_back(
        Printable(series.numbers.empty()
                      ? series.before
                      : absl::StrCat(series.before, "{", Ranges(series.numbers),
                                     "}", series.after)));
  }
  return patterns;
}

std::vector<std::string> SiteGroups(const pb::Fix& fix) {
  std::vector<LineSites> lines;
  for (const pb::Site& site : fix.fp32_sites()) {
    AddSite(site, LineToShow(site), lines);
  }
  std::vector<std::string> groups;
  for (const LineSites& sites : lines) {
    std::string text = Printable(absl::StrJoin(sites.ops, ", "));
    if (!sites.line.file().empty()) {
      absl::StrAppend(&text, " at ", Place(sites.line));
    }
    if (!sites.modules.empty()) {
      absl::StrAppend(&text, " in ",
                      absl::StrJoin(ModulePatterns(sites.modules), ", "));
    }
    groups.push_back(std::move(text));
  }
  return groups;
}

std::vector<std::string> EditSentences(const pb::PlainFix& plain,
                                       bool only_needed) {
  std::vector<LineSites> lines;
  for (const pb::PlainFix::Edit& edit : plain.edits()) {
    const pb::Site& site = edit.site();
    if (site.phase() == pb::OPTIMIZER || (only_needed && !edit.needed())) {
      continue;
    }
    LineSites& sites = AddSite(
        site, IsTorchLine(site.source()) ? pb::Frame() : site.source(), lines);
    sites.autocast |= edit.autocast();
    sites.needed |= edit.needed();
    sites.in_library |= site.frame().file() != sites.line.file();
  }
  std::vector<std::string> sentences(lines.size());
  absl::c_transform(lines, sentences.begin(), EditSentence);
  return sentences;
}

std::vector<std::string> PlainAdvice(const pb::PlainFix& plain) {
  std::vector<std::string> advice;
  for (const pb::PlainFix::Edit& edit : plain.edits()) {
    if (edit.site().phase() != pb::OPTIMIZER) continue;
    const pb::Frame& line = edit.site().source();
    AddOnce(absl::StrCat(
                "The optimizer step",
                IsTorchLine(line) || line.file().empty() ? ""
                                                         : " at " + Place(line),
                " needs float32: keep the parameters, and with them its state, "
                "in float32, and run the forward pass under torch.autocast."),
            advice);
  }
  if (!plain.fp32_modules().empty()) {
    advice.push_back(
        absl::StrCat("Keep ",
                     absl::StrJoin(ModulePatterns({plain.fp32_modules().begin(),
                                                   plain.fp32_modules().end()}),
                                   ", "),
                     " in float32, with inputs and results",
                     plain.autocast() ? ", and with autocast off." : "."));
  }
  const std::vector<std::string> edits =
      EditSentences(plain, /*only_needed=*/false);
  advice.insert(advice.end(), edits.begin(), edits.end());
  if (!edits.empty()) {
    advice.emplace_back(
        "After an edit, pass the float32 result on as it is, and cast back "
        "only where a layer needs it.");
  }
  return advice;
}

}  // namespace nanhound
