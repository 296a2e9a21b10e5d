#include "proto/print/bisection.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"
#include "proto/print/phrases.h"
#include "proto/print/replay_json.h"

namespace nanhound {

std::vector<std::string> AllAdvice(const pb::Bisection& bisection) {
  std::vector<std::string> advice(bisection.advice().begin(),
                                  bisection.advice().end());
  for (const pb::Remedy& remedy : bisection.remedies()) {
    advice.push_back(remedy.text());
  }
  return advice;
}

Json BisectionJson(const pb::Bisection& bisection) {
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
          {"advice", AllAdvice(bisection)},
          {"remedies", RemediesJson(bisection.remedies())}};
}

std::string BisectionText(const pb::Bisection& bisection,
                          const std::string& saved_to) {
  std::vector<std::string> sites;
  for (const pb::Site& site : bisection.fix().fp32_sites()) {
    sites.push_back(absl::StrCat(site.op(), " at ", FullPlace(site)));
  }
  std::string text =
      bisection.verified()
          ? absl::StrCat("nanhound: running ", Count(sites.size(), "site"),
                         " in fp32 cures the slice.\n\n")
          : "nanhound: no fp32 fix could be verified.\n\n";
  absl::StrAppend(&text, Labelled("reason", WrapSentence(bisection.reason())),
                  Labelled(bisection.verified() ? "sites" : "guess", sites),
                  Labelled("advice", WrapSentences(AllAdvice(bisection))));
  if (!saved_to.empty()) {
    text +=
        Labelled("next", {absl::StrCat("nanhound run --fix ",
                                       ShellWord(saved_to), " -- COMMAND")});
  } else if (bisection.verified()) {
    text += Labelled(
        "next", {"`nanhound bisect -- COMMAND` proves a fix on the program"});
  }
  return text;
}

}  // namespace nanhound
