#include "replay/json_output.h"

#include <cmath>
#include <optional>

#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"
#include "proto/base/text.h"
#include "replay/slice.h"

namespace nanhound::replay {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kSchema = 1;

std::string Dump(const Json& json) {
  return json.dump(-1, ' ', /*ensure_ascii=*/true,
                   Json::error_handler_t::replace) +
         "\n";
}

Json Number(double value) {
  if (std::isfinite(value)) return value;
  return std::isnan(value) ? "nan" : value > 0 ? "inf" : "-inf";
}

Json OrNull(std::optional<bool> value) { return value ? Json(*value) : Json(); }
Json OrNull(const std::string& text) {
  return text.empty() ? Json() : Json(text);
}

Json FrameJson(const pb::Frame& frame) {
  return {{"file", frame.file()}, {"line", frame.line()}};
}

Json SiteJson(const pb::Site& site) {
  return {{"op", site.op()},
          {"phase", absl::StrCat(Name(site.phase()))},
          {"module", site.module()},
          {"source", FrameJson(site.source())},
          {"frame", FrameJson(site.frame())}};
}

Json OpJson(const pb::Slice& slice, int op) {
  Json json = {{"index", op}};
  json.update(SiteJson(slice.ops(op).site()));
  return json;
}

Json RunsAt(const std::vector<RunResult>& runs, size_t op) {
  Json json = Json::object();
  for (const RunResult& run : runs) {
    if (op < run.ops.size()) {
      const Stats& stats = run.ops[op];
      json[run.name] = {{"dtype", stats.dtype},
                        {"max_abs", Number(stats.max_abs)},
                        {"relative_error", Number(stats.relative_error)},
                        {"flushed_to_zero", stats.flushed_to_zero},
                        {"nan", stats.nan},
                        {"pos_inf", stats.pos_inf},
                        {"neg_inf", stats.neg_inf}};
    } else if (op == run.ops.size() && run.failure) {
      json[run.name] = {{"error", run.failure->message}};
    }
  }
  return json;
}

Json NumbersJson(const std::vector<ElementComparison::Number>& numbers) {
  Json json = Json::object();
  for (const auto& number : numbers) json[number.name] = Number(number.value);
  return json;
}

Json OriginJson(const pb::Slice& slice, const OriginCheck& check) {
  Json json = OpJson(slice, OriginIndex(slice));
  json["skipped"] = OrNull(check.skipped);
  if (!check.skipped.empty()) return json;
  json["reproduced"] = check.mismatch.empty();
  json["bit_exact"] = check.bit_exact;
  json["error_from_recording"] =
      check.error_from_recording ? Number(*check.error_from_recording) : Json();
  json["runs"] = RunsAt(check.runs, 0);
  json["compared"] = OrNull(check.compared);
  json["sizes"] = check.sizes;
  json["elements"] = check.elements;
  json["diverging"] = check.diverging;
  Json& examples = json["examples"] = Json::array();
  for (const ElementComparison& example : check.examples) {
    examples.push_back({{"index", example.index},
                        {"inputs", NumbersJson(example.inputs)},
                        {"results", NumbersJson(example.results)},
                        {"error", Number(example.error)}});
  }
  return json;
}

}  // namespace

std::string DiagnosisJson(const pb::Slice& slice, const Diagnosis& diagnosis) {
  Json rows = Json::array();
  for (int op = 0; op < slice.ops_size(); ++op) {
    Json& row = rows.emplace_back(OpJson(slice, op));
    row["origin"] = op == OriginIndex(slice);
    row["divergence"] = op == diagnosis.divergence;
    row["runs"] = RunsAt(diagnosis.runs, op);
  }
  return Dump({
      {"schema", kSchema},
      {"reproduced", diagnosis.reproduced()},
      {"fp32_cures", OrNull(diagnosis.fp32_cures)},
      {"reason", diagnosis.reason},
      {"verdict", absl::StrCat(VerdictName(diagnosis.verdict))},
      {"bf16_suffices", OrNull(diagnosis.bf16_suffices)},
      {"device", diagnosis.device},
      {"device_differs", diagnosis.device_differs},
      {"divergence",
       diagnosis.divergence ? OpJson(slice, *diagnosis.divergence) : Json()},
      {"origin", OriginJson(slice, diagnosis.origin)},
      {"rows", std::move(rows)},
      {"cuts",
       std::vector<std::string>(slice.cuts().begin(), slice.cuts().end())},
      {"notes", diagnosis.notes},
  });
}

std::string BisectionJson(const Bisection& bisection) {
  Json sites = Json::array();
  for (const pb::Site& site : bisection.fix.fp32_sites())
    sites.push_back(SiteJson(site));
  return Dump({{"schema", kSchema},
               {"verified", bisection.verified},
               {"scope", "slice"},
               {"reason", bisection.reason},
               {"fp32_cures", OrNull(bisection.fp32_cures)},
               {"fp32_sites", std::move(sites)},
               {"advice", bisection.advice}});
}

std::string ErrorJson(absl::string_view message) {
  return Dump({{"schema", kSchema}, {"error", absl::StrCat(message)}});
}

}  // namespace nanhound::replay
