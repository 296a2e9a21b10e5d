#include "proto/print/comparison.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"
#include "proto/names.h"
#include "proto/print/fix_advice.h"
#include "proto/print/phrases.h"
#include "proto/print/replay_json.h"

namespace nanhound {
namespace {

using Lines = std::vector<std::string>;

constexpr size_t kMostLines = 6;

std::string Percent(double share) {
  return Number(100 * share, share < 0.1 ? 2 : 3) + "%";
}

std::string IsOffBy(const std::string& measure, double error) {
  const std::string subject =
      measure == "lost updates" ? "updates of some weights" : measure;
  return absl::StrCat(subject, measure == "loss" ? " is" : " are", " off by ",
                      Percent(error));
}

Lines Shortened(Lines lines) {
  if (lines.size() <= kMostLines) return lines;
  const size_t more = lines.size() - kMostLines + 1;
  lines.resize(kMostLines - 1);
  lines.push_back(absl::StrCat("... and ", more, " more, which --json lists"));
  return lines;
}

std::string How(const pb::Comparison::Suspect& suspect) {
  const std::string& cause = suspect.cause();
  const std::string off =
      absl::StrCat("its results are off by ", Percent(suspect.own_error()));
  if (cause == "lost update")
    return absl::StrCat("the change is too small to move a weight in ",
                        suspect.dtype());
  if (cause == "underflow")
    return absl::StrCat("small values become 0 in ", suspect.dtype());
  if (cause == "saturation")
    return absl::StrCat("large values do not fit ", suspect.dtype());
  if (cause == "long sum")
    return absl::StrCat("later terms are too small for the sum in ",
                        suspect.dtype(), ", and ", off);
  if (cause == "kernel")
    return absl::StrCat(off, ", far more than one rounding to ",
                        suspect.dtype(), " explains");
  return absl::StrCat(off, " in ", suspect.dtype(), ", and ",
                      suspect.has_magnified_by()
                          ? OpAtLine(suspect.magnified_by()) + " magnifies that"
                          : "later ops magnify that");
}

Lines SuspectLines(const pb::Comparison::Suspect& suspect) {
  const pb::Site& site = suspect.site();
  Lines lines = {absl::StrCat(
      OpInModule(site),
      site.phase() == pb::FORWARD ? "" : absl::StrCat(", ", Name(site.phase())),
      suspect.calls() > 1
          ? absl::StrCat(", and its ",
                         Count(suspect.calls() - 1, "further call"))
          : "")};
  if (Place(site.frame()) != Place(site.source()))
    lines.push_back(FrameLine(site.frame()));
  lines.push_back(FrameLine(site.source()));
  const std::string adds =
      suspect.added_error() > 0
          ? absl::StrCat(" It adds ", Percent(suspect.added_error()), ".")
          : "";
  for (const std::string& line : WrapSentence(
           absl::StrCat(suspect.cause(), ": ", How(suspect), ".", adds))) {
    lines.push_back(line);
  }
  return lines;
}

}  // namespace

std::string FixSentence(const pb::Comparison& comparison) {
  return absl::StrCat(
      "With ", Count(comparison.fix().fp32_sites_size(), "site"),
      " in fp32, the ",
      IsOffBy(comparison.decided_by(), comparison.error_with_fix()), ".");
}

std::string VerdictSentence(const pb::Comparison& comparison) {
  const pb::Comparison::Measure* lead = &comparison.measures(0);
  for (const pb::Comparison::Measure& measure : comparison.measures()) {
    if (measure.name() == comparison.decided_by()) lead = &measure;
  }
  return absl::StrCat("step ", comparison.step(),
                      comparison.agrees() ? " agrees with" : " differs from",
                      " fp32. The ", IsOffBy(lead->name(), lead->error()),
                      "; rounding alone would explain about ",
                      Percent(lead->noise()), ".");
}

std::string ComparisonText(const pb::Comparison& comparison,
                           const std::string& finding_words) {
  std::vector<Lines> rows;
  for (const pb::Comparison::Measure& measure : comparison.measures()) {
    rows.push_back({measure.name(), Percent(measure.error()),
                    "noise " + Percent(measure.noise())});
  }
  std::string text =
      absl::StrCat("nanhound: ", VerdictSentence(comparison), "\n\n");
  for (int i = 0; i < comparison.sites_size(); ++i) {
    text += Labelled(absl::StrCat(i + 1), SuspectLines(comparison.sites(i)));
  }
  Lines lost;
  for (const pb::Comparison::LostUpdate& update : comparison.lost_updates()) {
    lost.push_back(absl::StrCat(Percent(update.share()), " of ",
                                update.parameter(), " did not move"));
  }
  text += Labelled("lost", Shortened(lost));
  Lines kernels;
  for (const pb::Comparison::Kernel& kernel : comparison.kernels()) {
    kernels.push_back(absl::StrCat(
        OpAtLine(kernel.site()), " is off by ", Percent(kernel.error()), " in ",
        kernel.dtype(), ", where rounding explains ", Percent(kernel.noise())));
  }
  text += Labelled("kernels", Shortened(kernels));
  if (comparison.has_fix()) {
    Lines fix = Shortened(SiteGroups(comparison.fix()));
    fix.insert(fix.begin(), FixSentence(comparison));
    text += Labelled("fp32", fix);
  }
  absl::StrAppend(&text, Labelled("errors", Columns(rows)),
                  Labelled("notes", WrapSentences(comparison.notes())));
  if (!comparison.has_fix()) return text;
  return text +
         Labelled("next", {"nanhound bisect -o fix.json" + finding_words});
}

Json ComparisonJson(const pb::Comparison& comparison) {
  Json json = {{"schema", kReplaySchema}};
  json.update(MessageJson(comparison));
  for (int i = 0; i < comparison.sites_size(); ++i) {
    Json& site = json["sites"][i];
    site.erase("site");
    site.update(ShortSiteJson(comparison.sites(i).site()));
  }
  for (int i = 0; i < comparison.along_size(); ++i)
    json["along"][i]["site"] = ShortSiteJson(comparison.along(i).site());
  for (int i = 0; i < comparison.kernels_size(); ++i)
    json["kernels"][i]["site"] = ShortSiteJson(comparison.kernels(i).site());
  json.erase("fix");
  json["fp32_sites"] = Json::array();
  for (const pb::Site& site : comparison.fix().fp32_sites())
    json["fp32_sites"].push_back(ShortSiteJson(site));
  return json;
}

}  // namespace nanhound
