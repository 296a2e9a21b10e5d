#include "proto/print/bisection.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"
#include "proto/base/text.h"
#include "proto/print/fix_advice.h"
#include "proto/print/phrases.h"
#include "proto/print/replay_json.h"

namespace nanhound {
namespace {

constexpr char kNotRun[] =
    "`nanhound bisect -- COMMAND` runs the program with it";

}  // namespace

std::vector<std::string> AllAdvice(const pb::Bisection& bisection) {
  std::vector<std::string> advice(bisection.advice().begin(),
                                  bisection.advice().end());
  for (const pb::Remedy& remedy : bisection.remedies()) {
    advice.push_back(remedy.text());
  }
  return advice;
}

Json ScriptJson(const std::string& path, const pb::PlainFix& plain, bool proved,
                const std::string& reason) {
  if (path.empty()) return {};
  return {{"path", ValidUtf8(path)},
          {"proved", proved},
          {"reason", reason},
          {"fp32_modules", At(MessageJson(plain), "fp32_modules")}};
}

Json BisectionJson(const pb::Bisection& bisection, const SavedFix& saved) {
  Json sites = Json::array();
  for (const pb::Site& site : bisection.fix().fp32_sites()) {
    sites.push_back(ShortSiteJson(site));
  }
  return {{"schema", kReplaySchema},
          {"verified", bisection.verified()},
          {"scope", "slice"},
          {"reason", bisection.reason()},
          {"fp32_cures",
           bisection.has_fp32_cures() ? Json(bisection.fp32_cures()) : Json()},
          {"fp32_sites", std::move(sites)},
          {"groups", SiteGroups(bisection.fix())},
          {"script",
           ScriptJson(saved.script, bisection.fix().plain(), false, kNotRun)},
          {"advice", AllAdvice(bisection)},
          {"remedies", RemediesJson(bisection.remedies())}};
}

std::string BisectionText(const pb::Bisection& bisection,
                          const SavedFix& saved) {
  const std::vector<std::string> sites = SiteGroups(bisection.fix());
  std::string text =
      bisection.verified()
          ? absl::StrCat("nanhound: running ",
                         Count(bisection.fix().fp32_sites_size(), "site"),
                         " in fp32 cures the slice.\n\n")
          : "nanhound: no fp32 fix could be verified.\n\n";
  absl::StrAppend(&text, Labelled("reason", WrapSentence(bisection.reason())),
                  Labelled(bisection.verified() ? "sites" : "guess", sites),
                  Labelled("advice", WrapSentences(AllAdvice(bisection))));
  if (!saved.sites.empty()) {
    text += Labelled("script", WrapSentence(absl::StrCat(
                                   saved.script, " is not proved: ", kNotRun)));
    text +=
        Labelled("next", {absl::StrCat("nanhound run --fix ",
                                       ShellWord(saved.sites), " -- COMMAND")});
  } else if (bisection.verified()) {
    text += Labelled(
        "next", {"`nanhound bisect -- COMMAND` proves a fix on the program"});
  }
  return text;
}

}  // namespace nanhound
