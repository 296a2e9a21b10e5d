#include "tools/cli/report/html/markup.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "proto/base/text.h"

namespace nanhound {
namespace {

constexpr char kHead[] = R"(<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { --page: #f6f5f1; --card: #fff; --ink: #22262b; --soft: #667079; --rule: #e3e1da;
  --fine: #e4e9ee; --nan: #b8372b; --inf: #c2700f; --calm: #2f6690; --mark: #fbf3e4; }
@media (prefers-color-scheme: dark) {
  :root { --page: #17191c; --card: #202327; --ink: #e4e6e8; --soft: #99a2ab; --rule: #34383e;
    --fine: #343b43; --nan: #f0776b; --inf: #e9a548; --calm: #7db2dc; --mark: #332c1f; } }
* { box-sizing: border-box; }
body { margin: 0; background: var(--page); color: var(--ink); font: 15px/1.5 system-ui, sans-serif; }
main { max-width: 1080px; margin: 0 auto; padding: 32px 24px; }
header { color: var(--soft); font-size: 13px; overflow-wrap: anywhere; }
header b { color: var(--ink); margin-right: 10px; }
article { margin: 20px 0 40px; }
h1 { font-size: 26px; line-height: 1.25; margin: 0; font-weight: 600; overflow-wrap: anywhere; }
h2 { font-size: 12px; letter-spacing: .06em; text-transform: uppercase; color: var(--soft); margin: 0 0 10px; }
p { margin: 8px 0 0; }
.cause { font-size: 18px; color: var(--soft); margin-top: 4px; }
.note { color: var(--soft); font-size: 13px; }
section { background: var(--card); border: 1px solid var(--rule); border-radius: 8px;
  padding: 16px 20px; margin-top: 14px; overflow-x: auto; }
.pair { display: flex; flex-wrap: wrap; column-gap: 14px; }
.pair section { flex: 1 1 380px; }
dl { display: grid; grid-template-columns: 76px 1fr; gap: 6px 12px; margin: 0; align-items: baseline; }
dt { color: var(--soft); font-size: 13px; }
dd, code { margin: 0; font: 13px/1.55 ui-monospace, Menlo, Consolas, monospace;
  white-space: pre-wrap; overflow-wrap: anywhere; }
table { border-collapse: collapse; width: 100%; font-size: 13px; }
th { text-align: left; color: var(--soft); font-weight: 500; }
th, td { padding: 5px 12px 5px 6px; vertical-align: baseline; }
td { border-top: 1px solid var(--rule); }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap; }
.marked { background: var(--mark); }
.nan { color: var(--nan); fill: var(--nan); font-weight: 600; }
.inf { color: var(--inf); fill: var(--inf); font-weight: 600; }
.fine { color: var(--soft); fill: var(--fine); }
.calm { color: var(--calm); fill: var(--calm); }
svg { display: block; }
svg.chart { width: 100%; }
svg.bar { display: inline-block; margin-right: 8px; }
svg text { font-size: 11px; fill: var(--soft); }
.grid { stroke: var(--rule); }
.limit { stroke: var(--nan); stroke-dasharray: 4 3; }
.curve { stroke: var(--calm); stroke-width: 1.8; fill: none; stroke-linejoin: round; }
.floor { stroke: var(--soft); stroke-width: 1; fill: none; }
.source { display: none; scroll-margin-top: 420px; }
.source:target { display: block; background: var(--mark); padding: 8px 12px; }
code.text { display: block; }
</style>
)";

}  // namespace

std::string Escape(absl::string_view text) {
  return absl::StrReplaceAll(Printable(text), {{"&", "&amp;"},
                                               {"<", "&lt;"},
                                               {">", "&gt;"},
                                               {"\"", "&quot;"},
                                               {"'", "&#39;"}});
}

std::string Tag(absl::string_view name, absl::string_view text,
                absl::string_view classes) {
  return Around(name, Escape(text), classes);
}

std::string Around(absl::string_view name, absl::string_view html,
                   absl::string_view classes) {
  const std::string attribute =
      classes.empty() ? "" : absl::StrCat(" class=\"", classes, "\"");
  return absl::StrCat("<", name, attribute, ">", html, "</", name, ">");
}

std::string Card(absl::string_view title_text, absl::string_view html) {
  if (html.empty()) return "";
  return Around("section", absl::StrCat(Tag("h2", title_text), html)) + "\n";
}

std::string Page(absl::string_view title_text, absl::string_view html) {
  return absl::StrCat(kHead, Tag("title", title_text), "\n</head>\n<body>\n",
                      Around("main", html), "\n</body>\n</html>\n");
}

}  // namespace nanhound
