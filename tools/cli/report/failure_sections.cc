#include "tools/cli/report/failure_sections.h"

#include <algorithm>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "proto/dtype.h"
#include "proto/names.h"
#include "proto/print/phrases.h"
#include "proto/run/run.h"
#include "tools/cli/report/headline.h"

namespace nanhound {
namespace {

using Lines = std::vector<std::string>;

Lines ErrorLines(const pb::Finding& finding) {
  constexpr size_t kMaxLines = 6;
  const pb::Failure& failure = finding.failure();
  const bool both =
      !failure.exception_type().empty() && !failure.message().empty();
  Lines lines =
      absl::StrSplit(absl::StrCat(failure.exception_type(), both ? ": " : "",
                                  failure.message()),
                     '\n', absl::SkipWhitespace());
  if (lines.size() > kMaxLines) {
    const size_t more = lines.size() - kMaxLines;
    lines.resize(kMaxLines);
    lines.push_back(
        absl::StrCat("... and ", Count(more, "more line"), " in show --json"));
  }
  // For other kinds the origin section already gives the op or line that
  // failed.
  if (IsNumeric(finding.kind()) && failure.has_site()) {
    const pb::Site& site = failure.site();
    if (!site.op().empty()) lines.push_back("from " + OpInModule(site));
    const pb::Frame& frame = site.has_source() ? site.source() : site.frame();
    if (!frame.file().empty()) lines.push_back(FrameLine(frame));
  }
  return lines;
}

Lines IndexLines(const pb::Failure& failure) {
  if (!failure.has_bad_index()) return {};
  const pb::Failure::BadIndex& bad = failure.bad_index();
  return {absl::StrCat(bad.argument().empty() ? "the index" : bad.argument(),
                       " holds ", bad.value(), " at flat position ",
                       bad.position(), ", and valid indices are in [",
                       bad.low(), ", ", bad.high(), ")")};
}

Lines DtypeLines(const pb::Failure& failure) {
  std::vector<Lines> rows;
  for (const pb::Failure::DtypeSource& source : failure.dtypes()) {
    rows.push_back(
        {source.argument(), source.dtype(),
         source.site().op().empty()
             ? "not made by a traced op"
             : absl::StrCat("from ", OpAtPlace(source.site()),
                            source.autocast() ? ", under autocast" : "")});
  }
  return Columns(rows);
}

Lines AutocastLines(const pb::Failure& failure) {
  if (failure.dtypes().empty() || failure.device_type().empty()) return {};
  const bool on = failure.autocast_enabled();
  const bool rule = failure.autocast_rule();
  return {absl::StrCat(on ? "on" : "off", " at this op, ",
                       on == rule ? "and" : "but", " the op has ",
                       rule ? "an" : "no", " autocast rule for ",
                       failure.device_type())};
}

// The advice is to cast the other arguments to the widest dtype among them. But
// float64 is passed over, since it mostly slips in with NumPy's arrays.
int Rank(const pb::Failure::DtypeSource& source) {
  const Dtype* dtype = FindDtype(source.dtype());
  return dtype == nullptr || source.dtype() == "float64" ? 0 : dtype->bytes;
}

Lines CastLines(const pb::Finding& finding) {
  const pb::Failure& failure = finding.failure();
  if (absl::StrContains(failure.message(), "without overflow")) {
    return {"a number in the call does not fit the tensor's dtype;",
            "for a mask, use torch.finfo(tensor.dtype).min"};
  }
  if (absl::StrContains(failure.message(), "unscale FP16")) {
    return {
        "keep the trainable parameters in float32, and let autocast cast them"};
  }
  // Outside an op, it is not known which of the tensors was refused.
  if (failure.dtypes().empty() || finding.kind() == pb::KIND_PROGRAM_ERROR)
    return {};
  const std::string& op =
      (failure.has_site() ? failure.site() : finding.site()).op();
  // Never advise casting an in-place op's target: the write would go to the
  // copy.
  const bool in_place = OpFamily(op) != op;
  const pb::Failure::DtypeSource& model =
      in_place
          ? failure.dtypes(0)
          : *std::max_element(
                failure.dtypes().begin(), failure.dtypes().end(),
                [](const auto& a, const auto& b) { return Rank(a) < Rank(b); });
  Lines others;
  bool autocast_helps = failure.autocast_rule() && !failure.autocast_enabled();
  for (const pb::Failure::DtypeSource& source : failure.dtypes()) {
    autocast_helps &= source.dtype() != "float64";
    if (source.dtype() != model.dtype()) others.push_back(source.argument());
  }
  if (others.empty()) return {};
  Lines lines = {absl::StrCat("cast ", absl::StrJoin(others, " and "),
                              " with .to(torch.", model.dtype(), "), to match ",
                              model.argument())};
  if (autocast_helps) {
    lines.emplace_back("or move the call inside the autocast block");
  }
  return lines;
}

Lines EarlierFaultLines(const Run& run, const RunFinding& found) {
  if (IsNumeric(found.finding.kind())) return {};
  if (found.finding.kind() == pb::KIND_FP16_RANGE) return {};
  for (const RunFinding& other : run.findings) {
    if (!IsNumeric(other.finding.kind()) ||
        other.finding.time_ns() > found.finding.time_ns()) {
      continue;
    }
    return {absl::StrCat("a numeric fault came before this error: finding ",
                         FindingNumber(run, other), ", at step ",
                         other.finding.step(), ","),
            absl::StrCat(
                CausePhrase(other.finding),
                other.trace->header().rank() == found.trace->header().rank()
                    ? ". There may be two problems."
                    : ". That was on another rank, which then stopped.")};
  }
  const uint64_t ops = found.trace->summary().coverage().ops();
  if (ops == 0 && found.finding.kind() == pb::KIND_PROGRAM_ERROR) {
    return {"no numeric fault was seen before this error: no op was traced"};
  }
  return {found.finding.notes().empty()
              ? "no numeric fault came before this error"
              : "no numeric fault had done damage before this error"};
}

Lines VersionLines(const RunFinding& found) {
  if (found.finding.kind() != pb::KIND_PROGRAM_ERROR) return {};
  pb::Environment known = KnownEnvironment(*found.trace, &found.finding);
  known.mutable_packages()->insert(known.versions().begin(),
                                   known.versions().end());
  return Wrap(SortedEntries(known.packages(), " "), ", ");
}

}  // namespace

std::vector<Section> ExplainFailure(const Run& run, const RunFinding& found) {
  const pb::Failure& failure = found.finding.failure();
  return {{"error", ErrorLines(found.finding)},
          {"index", IndexLines(failure)},
          {"kernel", {failure.kernels().begin(), failure.kernels().end()}},
          {"dtypes", DtypeLines(failure)},
          {"autocast", AutocastLines(failure)},
          {"remedy", CastLines(found.finding)},
          {"before", EarlierFaultLines(run, found)},
          {"versions", VersionLines(found)}};
}

}  // namespace nanhound
