#include "proto/print/replay_json.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"
#include "proto/names.h"

namespace nanhound {
namespace {

using google::protobuf::RepeatedPtrField;

Json TextOrNull(const std::string& text) {
  return text.empty() ? Json() : Json(text);
}

Json FileAndLineJson(const pb::Frame& frame) {
  return {{"file", frame.file()}, {"line", frame.line()}};
}

Json RowSiteJson(const pb::Replay& replay, uint32_t row) {
  Json json = {{"index", row}};
  json.update(ShortSiteJson(replay.rows(static_cast<int>(row)).site()));
  return json;
}

Json ResultsJson(const RepeatedPtrField<pb::OpResult>& results) {
  Json json = Json::object();
  for (const pb::OpResult& result : results) {
    if (result.has_error()) {
      json[result.run()] = {{"error", result.error()}};
      continue;
    }
    const pb::Census& census = result.census();
    json[result.run()] = {
        {"dtype", result.dtype()},
        {"max_abs", NumberJson(census.max_abs())},
        {"relative_error", NumberJson(result.relative_error())},
        {"flushed_to_zero", result.flushed_to_zero()},
        {"nan", census.nan()},
        {"pos_inf", census.pos_inf()},
        {"neg_inf", census.neg_inf()}};
  }
  return json;
}

Json OperandsJson(const RepeatedPtrField<pb::Element::Operand>& operands) {
  Json json = Json::object();
  for (const pb::Element::Operand& operand : operands) {
    json[operand.name()] = NumberJson(operand.value());
  }
  return json;
}

Json OriginAloneJson(const pb::Replay& replay) {
  const pb::OriginAlone& alone = replay.origin_alone();
  Json json = RowSiteJson(replay, replay.origin());
  json["skipped"] = TextOrNull(alone.skipped());
  if (!alone.skipped().empty()) return json;
  json["reproduced"] = alone.reproduced();
  json["bit_exact"] = alone.bit_exact();
  json["error_from_recording"] = alone.has_error_from_recording()
                                     ? NumberJson(alone.error_from_recording())
                                     : Json();
  json["runs"] = ResultsJson(alone.results());
  json["compared"] = TextOrNull(alone.compared());
  json["sizes"] = alone.sizes();
  json["elements"] = alone.elements();
  json["diverging"] = alone.diverging();
  Json& examples = json["examples"] = Json::array();
  for (const pb::OriginAlone::Example& example : alone.examples()) {
    examples.push_back({{"index", example.index()},
                        {"inputs", OperandsJson(example.inputs())},
                        {"results", OperandsJson(example.results())},
                        {"error", NumberJson(example.error())}});
  }
  return json;
}

}  // namespace

Json ShortSiteJson(const pb::Site& site) {
  return {{"op", site.op()},
          {"phase", absl::StrCat(Name(site.phase()))},
          {"module", site.module()},
          {"source", FileAndLineJson(site.source())},
          {"frame", FileAndLineJson(site.frame())}};
}

Json RemediesJson(const RepeatedPtrField<pb::Remedy>& all) {
  Json list = Json::array();
  for (const pb::Remedy& remedy : all) {
    Json& json = list.emplace_back(MessageJson(remedy));
    json["site"] = ShortSiteJson(remedy.site());
  }
  return list;
}

Json ReplayJson(const pb::Replay& replay) {
  Json rows = Json::array();
  for (const pb::Replay::Row& row : replay.rows()) {
    const uint32_t index = rows.size();
    Json& json = rows.emplace_back(RowSiteJson(replay, index));
    json["origin"] = index == replay.origin();
    json["divergence"] =
        replay.has_divergence() && index == replay.divergence();
    json["runs"] = ResultsJson(row.results());
  }
  return {
      {"schema", kReplaySchema},
      {"reproduced", replay.reproduced()},
      {"fp32_cures",
       replay.has_fp32_cures() ? Json(replay.fp32_cures()) : Json()},
      {"reason", replay.reason()},
      {"verdict", replay.verdict()},
      {"bf16_suffices",
       replay.has_bf16_suffices() ? Json(replay.bf16_suffices()) : Json()},
      {"device", replay.device()},
      {"device_differs", replay.device_differs()},
      {"divergence", replay.has_divergence()
                         ? RowSiteJson(replay, replay.divergence())
                         : Json()},
      {"origin", OriginAloneJson(replay)},
      {"rows", std::move(rows)},
      {"cuts", replay.cuts()},
      {"notes", replay.notes()},
      {"remedies", RemediesJson(replay.remedies())},
  };
}

Json ReplayErrorJson(const std::string& message) {
  return {{"schema", kReplaySchema}, {"error", message}};
}

}  // namespace nanhound
