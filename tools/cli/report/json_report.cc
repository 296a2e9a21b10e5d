#include "tools/cli/report/json_report.h"

#include <complex>
#include <filesystem>
#include <variant>

#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"
#include "proto/io/saved_replay.h"
#include "proto/names.h"
#include "proto/print/json.h"
#include "proto/run/blind_spots.h"
#include "proto/run/run.h"
#include "tools/cli/report/headline.h"
#include "tools/cli/report/value_sections.h"

namespace nanhound {
namespace {

struct ElementJson {
  Json operator()(double value) const { return NumberJson(value); }
  Json operator()(std::complex<double> value) const {
    return Json::array({NumberJson(value.real()), NumberJson(value.imag())});
  }
  template <typename Whole>
  Json operator()(Whole value) const {
    return value;
  }
};

Json TensorJson(const SavedTensor& saved) {
  Json json = Json::object();
  json["name"] = saved.name;
  json["op"] = saved.op->site().op();
  json["saved"] = saved.tensor.blob() != 0;
  json.update(MessageJson(saved.tensor));
  json.erase("blob");
  return json;
}

Json SliceJson(const pb::Slice& slice) {
  Json json = Json::object();
  json["ops"] = slice.ops_size();
  json["ancestors_cut"] = slice.ancestors_cut();
  json["chain_cut"] = slice.chain_cut();
  json["batch_cut"] = slice.batch_cut();
  json["inputs_lost"] = slice.inputs_lost();
  json["cuts"] = Json::array();
  for (const std::string& cut : slice.cuts()) json["cuts"].push_back(cut);
  return json;
}

std::string TracePath(const TraceReader& trace) {
  return std::filesystem::absolute(trace.path());
}

Json FindingJson(const Run& run, const RunFinding& found) {
  pb::Finding finding = found.finding;
  finding.clear_slice();
  *finding.mutable_environment() = KnownEnvironment(*found.trace, &finding);

  Json json = Json::object();
  json["number"] = FindingNumber(run, found);
  json["headline"] = Headline(finding);
  json.update(MessageJson(finding.site()));
  json.update(MessageJson(finding));
  json.erase("site");
  json["kind"] = absl::StrCat(Name(finding.kind()));
  json["rank"] = found.trace->header().rank();
  json["receiving_ranks"] = found.receiving_ranks;
  json["count"] = found.count;
  json["trace"] = TracePath(*found.trace);
  json["slice"] = SliceJson(found.finding.slice());
  const RunFinding* divergence = DivergenceBefore(run, found);
  json["divergence"] =
      divergence ? Json(FindingNumber(run, *divergence)) : Json();
  if (finding.has_instability()) {
    const auto comparison = ReadSavedComparison(ComparisonPath(found));
    Json& agrees = json["instability"]["agrees_with_fp32"];
    if (comparison && !(comparison->agrees() && comparison->too_sensitive()))
      agrees = comparison->agrees();
  }
  json["history"] = Json::array();
  for (const auto& [step, max_abs] : OriginHistory(found)) {
    json["history"].push_back({{"step", step}, {"max_abs", max_abs}});
  }
  json["tensors"] = Json::array();
  for (const SavedTensor& saved : SavedTensors(found.finding)) {
    json["tensors"].push_back(TensorJson(saved));
  }
  return json;
}

Json SeriesJson(const pb::Series& series, int rank) {
  Json json = {{"measure", Name(series.measure())},
               {"module", series.module()},
               {"optimizer", series.optimizer()},
               {"rank", rank},
               {"steps", Json::array()},
               {"values", Json::array()}};
  for (const auto& [step, value] : PointsOf(series)) {
    json["steps"].push_back(step);
    json["values"].push_back(value);
  }
  return json;
}

Json TraceJson(const TraceReader& trace) {
  Json json = MessageJson(trace.header());
  json["environment"] = MessageJson(KnownEnvironment(trace, nullptr));
  json["path"] = TracePath(trace);
  json["finished"] = trace.summary().finished();
  json["ops"] = trace.summary().coverage().ops();
  return json;
}

}  // namespace

std::string JsonReport(const Run& run, const RunFinding* only) {
  const pb::Summary total = TotalSummary(run);
  Json json = Json::object();
  json["schema"] = 1;
  json["finished"] = total.finished();
  const std::vector<std::string> blind_spots = BlindSpots(run);
  json["complete"] = blind_spots.empty();
  json["blind_spots"] = blind_spots;
  json["steps"] = total.steps();
  json["last_loss"] =
      total.has_last_loss() ? NumberJson(total.last_loss()) : Json();
  json["promoted_ops"] = total.promoted_ops();
  json["reruns"] = total.reruns();
  json["skipped_updates"] = total.skipped_updates();
  json["coverage"] = MessageJson(total.coverage());
  json["findings"] = Json::array();
  for (const RunFinding& found : run.findings) {
    if (only == nullptr || only == &found) {
      json["findings"].push_back(FindingJson(run, found));
    }
  }
  json["history"] = Json::array();
  for (const auto& trace : run.traces) {
    for (const pb::Series& series : trace->summary().series()) {
      json["history"].push_back(SeriesJson(series, trace->header().rank()));
    }
  }
  json["traces"] = Json::array();
  for (const auto& trace : run.traces) {
    json["traces"].push_back(TraceJson(*trace));
  }
  json["problems"] = run.problems;
  return Dump(json);
}

std::string JsonTensor(const SavedTensor& saved, const TensorValues& values) {
  Json json = Json::object();
  json["schema"] = 1;
  json.update(TensorJson(saved));
  json["stored_sizes"] = StoredSizes(saved.tensor);
  Json& list = json["values"] = Json::array();
  for (size_t i = 0; i < values.size(); ++i) {
    list.push_back(std::visit(ElementJson(), values[i]));
  }
  return Dump(json);
}

}  // namespace nanhound
