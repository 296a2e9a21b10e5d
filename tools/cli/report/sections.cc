#include "tools/cli/report/sections.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "proto/base/text.h"
#include "proto/names.h"
#include "proto/print/phrases.h"
#include "proto/run/run.h"
#include "tools/cli/report/failure_sections.h"
#include "tools/cli/report/headline.h"
#include "tools/cli/report/instability_sections.h"
#include "tools/cli/report/value_sections.h"

namespace nanhound {
namespace {

using Lines = std::vector<std::string>;

// The innermost line, and the user's own if that is another.
void AppendFrames(const pb::Frame& frame, const pb::Frame& source,
                  Lines& lines) {
  const bool same =
      frame.file() == source.file() && frame.line() == source.line();
  const bool library_line = !frame.file().empty() && !same;
  if (library_line) lines.push_back(FrameLine(frame));
  if (!source.file().empty()) {
    lines.push_back((library_line ? "called from " : "") + FrameLine(source));
  }
}

// For the ops whose names say nothing to one who has not read torch's source.
absl::string_view UsersWordsFor(absl::string_view op) {
  static constexpr std::pair<absl::string_view, absl::string_view> kWords[] = {
      {"lift_fresh", "torch.tensor(), as_tensor() or from_numpy()"},
      {"lift_fresh_copy", "torch.tensor()"},
      {"_to_copy", "a cast or a move: .to(), .half(), .cuda() or autocast's"},
      {"empty_strided", "torch.empty() or empty_like()"},
      {"addmm", "a matrix product with a bias, as in nn.Linear"},
      {"nll_loss_forward", "the last step of cross_entropy() or nll_loss()"},
      {"nll_loss2d_forward", "the last step of cross_entropy() or nll_loss()"},
      {"index_put", "an assignment to indexed elements"},
      {"_index_put_impl", "an assignment to indexed elements"},
      {"threshold_backward", "the gradient of ReLU"},
  };
  const std::string stem = StemOf(op);
  for (const auto& [name, words] : kWords) {
    if (name == stem) return words;
  }
  return "";
}

Lines OriginLines(const pb::Finding& finding) {
  const pb::Site& site = finding.site();
  Lines lines;
  if (!site.op().empty() || finding.kind() != pb::KIND_PROGRAM_ERROR) {
    std::string origin = OpInModule(site);
    if (!HasOrigin(finding.kind())) {
      origin = absl::StrCat(site.op().empty() ? DamagedThing(finding.damage())
                                              : "the result of " + origin,
                            finding.device().empty() ? "" : " on ",
                            finding.device());
    } else if (finding.kind() == pb::KIND_BAD_INPUT) {
      origin = site.op().empty() ? "a tensor that no op wrote"
                                 : "an input of " + origin;
    }
    lines.push_back(absl::StrCat(origin, finding.dtype().empty() ? "" : ", ",
                                 finding.dtype(),
                                 finding.autocast() ? " under autocast" : ""));
  }
  if (!finding.parameter().empty()) {
    lines.push_back((site.phase() == pb::OPTIMIZER ? "updating parameter "
                                                   : "it is parameter ") +
                    finding.parameter());
  }
  if (const absl::string_view words = UsersWordsFor(site.op());
      !words.empty()) {
    lines.push_back(absl::StrCat("that op is ", words));
  }
  if (!site.compiled_op().empty() && !finding.outside_dispatcher()) {
    lines.push_back(absl::StrCat(
        "inside torch.compile",
        StemOf(site.compiled_op()) == StemOf(site.op())
            ? ""
            : ", as a part of " + site.compiled_op(),
        site.phase() == pb::BACKWARD ? ", in the gradient of this line" : ""));
  }
  if (!site.forward_op().empty()) {
    lines.push_back(absl::StrCat(
        "in the gradient of ", site.forward_op(),
        site.node().empty() ? "" : absl::StrCat(" (", site.node(), ")"),
        ", whose forward line is"));
  } else if (!site.node().empty()) {
    lines.push_back("in the autograd node " + site.node());
  }
  AppendFrames(site.frame(), site.source(), lines);
  // One helper tends to launch all of a program's kernels, so its line alone
  // does not tell them apart.
  if (finding.outside_dispatcher() && finding.stack_size() > 1 &&
      finding.stack(0).user() && finding.stack(1).user()) {
    lines.push_back("called from " + FrameLine(finding.stack(1)));
  }
  return lines;
}

// For code that ran during backward, such as a custom Function's.
Lines ForwardLines(const pb::Finding& finding) {
  if (!finding.site().forward_op().empty()) return {};
  if (finding.forward_stack().empty()) return {};
  pb::Frame source;
  for (const pb::Frame& frame : finding.forward_stack()) {
    if (frame.user() && source.file().empty()) source = frame;
  }
  Lines lines;
  AppendFrames(finding.forward_stack(0), source, lines);
  return lines;
}

Lines PathLines(const pb::Finding& finding) {
  std::vector<Lines> rows;
  for (const PathStep& step : PathSteps(finding)) {
    rows.push_back({step.value, step.where});
    if (!step.what.empty()) rows.back().push_back(step.what);
  }
  return Columns(rows);
}

Lines SampleLines(const pb::Finding& finding) {
  if (finding.rows().empty()) return {};
  const bool one = finding.rows_size() == 1;
  std::string line =
      absl::StrCat(one ? "row " : "rows ", absl::StrJoin(finding.rows(), ", "),
                   " of the batch");
  if (!finding.samples().empty()) {
    absl::StrAppend(&line, one ? ": index " : ": indices ",
                    absl::StrJoin(finding.samples(), ", "),
                    " of the DataLoader's dataset");
  }
  if (!finding.batch_samples().empty()) {
    line +=
        ", unless its collate_fn reorders the samples. The JSON has all of the "
        "batch's under batch_samples.";
  }
  return WrapSentence(line);
}

Lines WhenLines(const RunFinding& found) {
  const pb::Finding& finding = found.finding;
  Lines lines;
  if (!finding.test().empty())
    lines.push_back("in the failed test " + finding.test());
  if (finding.call() > 1 && found.trace->summary().steps() == 0) {
    lines.push_back(absl::StrCat("in call ", finding.call(),
                                 " of its outermost module, counting from 1"));
  }
  if (finding.resumed()) {
    lines.emplace_back(
        "steps count from the start of this process, which resumed from a "
        "checkpoint");
  }
  if (finding.has_steps_before_resume()) {
    lines.push_back(absl::StrCat(
        "by the optimizer's own count, step ", finding.step(), " is step ",
        finding.step() + static_cast<uint64_t>(finding.steps_before_resume()),
        " of the whole run"));
  }
  return lines;
}

Lines RankLines(const RunFinding& found) {
  const pb::Header& header = found.trace->header();
  if (header.world_size() <= 1 && found.receiving_ranks.empty() &&
      found.finding.kind() != pb::KIND_TRANSIENT) {
    return {};
  }
  std::string line =
      absl::StrCat(found.finding.received()          ? "received by"
                   : found.finding.has_instability() ? "seen on"
                                                     : "born on",
                   " rank ", header.rank(), " of ",
                   std::max(header.world_size(), 1), " (", header.host(), ")");
  if (!found.receiving_ranks.empty()) {
    absl::StrAppend(&line, "; received by rank",
                    found.receiving_ranks.size() == 1 ? " " : "s ",
                    absl::StrJoin(found.receiving_ranks, ", "));
  }
  return WrapSentence(line);
}

Lines RepeatLines(const RunFinding& found) {
  if (found.count <= 1) return {};
  std::string line = Count(found.count, "time");
  for (const auto& repeats : found.trace->summary().repeats()) {
    if (repeats.finding() == found.finding.id()) {
      absl::StrAppend(&line, ", last at step ", repeats.last_step());
      break;
    }
  }
  return {line};
}

Lines FollowsLines(const Run& run, const RunFinding& found) {
  if (!found.finding.has_follows()) return {};
  for (const RunFinding& other : run.findings) {
    if (other.trace == found.trace &&
        other.finding.id() == found.finding.follows()) {
      return {absl::StrCat("finding ", FindingNumber(run, other),
                           ", which has the same origin")};
    }
  }
  return {"an earlier finding with the same origin"};
}

Lines DivergenceLines(const Run& run, const RunFinding& found) {
  const RunFinding* divergence = DivergenceBefore(run, found);
  if (divergence == nullptr) return {};
  return WrapSentence(absl::StrCat("finding ", FindingNumber(run, *divergence),
                                   ": the run had been diverging since step ",
                                   divergence->finding.step(),
                                   ", so look there for the cause"));
}

Lines NoteLines(const pb::Finding& finding) {
  Lines lines = WrapSentences(finding.notes());
  if (finding.received()) {
    lines.emplace_back(
        "The sender's trace is not here. Give show the folders of all hosts.");
  } else if (finding.kind() == pb::KIND_BAD_INPUT && lines.empty()) {
    lines.emplace_back(
        "No op computed it. Look at the data, a checkpoint, or uninitialised "
        "memory.");
  }
  const pb::Damage& damage = finding.damage();
  if (damage.type() == pb::Damage::SKIPPED_STEPS || damage.loss_scale() > 0) {
    lines.emplace_back(
        "A lower loss scale does not remove it, so training has stalled.");
  } else if (damage.skipped_steps() > 0) {
    lines.emplace_back("The weights no longer learn from the batches.");
  } else if (damage.type() == pb::Damage::GRADIENTS) {
    lines.emplace_back(
        "The program skipped the step or cleaned the gradient. Other steps "
        "still learn.");
  }
  return lines;
}

Lines CutLines(const pb::Slice& slice) {
  Lines lines = WrapSentences(slice.cuts());
  if (!lines.empty()) return lines;
  if (slice.ancestors_cut()) {
    lines.emplace_back("Some ops that fed the origin were not saved.");
  }
  if (slice.chain_cut()) lines.emplace_back("It ends before the damage.");
  if (slice.inputs_lost()) {
    lines.emplace_back("Some inputs were not saved; replay uses zeros.");
  }
  return lines;
}

Lines NextLines(const Run& run, const RunFinding& found, const Lines& paths) {
  const std::string target = FindingWords(FindingNumber(run, found), paths);
  const pb::Finding& finding = found.finding;
  if (finding.outside_dispatcher() && OriginOp(finding) != nullptr)
    return {"nanhound export -o FOLDER" + target};
  if (finding.outside_dispatcher()) {
    return {"nanhound run --eager -- COMMAND, if torch.compile made the kernel",
            "nanhound show --stack" + target};
  }
  if (OriginOp(finding) == nullptr) {
    return {"nanhound show --stack --env" + target};
  }
  if (finding.kind() == pb::KIND_BAD_INPUT ||
      (finding.kind() == pb::KIND_OP_ERROR &&
       finding.failure().dtypes().empty())) {
    return {"nanhound show --tensors" + target};
  }
  return {"nanhound replay" + target};
}

std::vector<Section> WithoutEmpty(std::vector<Section> sections) {
  std::erase_if(sections,
                [](const Section& section) { return section.lines.empty(); });
  return sections;
}

}  // namespace

std::vector<Section> Explain(const Run& run, const RunFinding& found,
                             const Lines& paths) {
  const pb::Finding& finding = found.finding;
  if (finding.kind() == pb::KIND_SAVED_STEP)
    return WithoutEmpty({{"slice", CutLines(finding.slice())}});
  if (finding.has_instability()) {
    std::vector<Section> sections = ExplainMovements(found);
    sections.insert(sections.begin() + 1, {"samples", SampleLines(finding)});
    sections.insert(sections.end(), {{"when", WhenLines(found)},
                                     {"ranks", RankLines(found)},
                                     {"repeats", RepeatLines(found)},
                                     {"slice", CutLines(finding.slice())}});
    for (Section& section : ExplainPrecision(
             found, FindingWords(FindingNumber(run, found), paths))) {
      sections.push_back(std::move(section));
    }
    return WithoutEmpty(std::move(sections));
  }
  std::vector<Section> sections = {
      {"after", DivergenceLines(run, found)},
      {HasOrigin(finding.kind()) ? "origin" : "first in", OriginLines(finding)},
      {"forward", ForwardLines(finding)},
      {"when", WhenLines(found)},
      {"values", ValueLines(finding)},
      {"samples", SampleLines(finding)},
      {"path", PathLines(finding)}};
  for (Section& section : ExplainFailure(run, found)) {
    sections.push_back(std::move(section));
  }
  sections.insert(sections.end(),
                  {{"ranks", RankLines(found)},
                   {"repeats", RepeatLines(found)},
                   {"follows", FollowsLines(run, found)},
                   {"ignored", WrapSentences(finding.ignored())},
                   {"notes", NoteLines(finding)},
                   {"slice", CutLines(finding.slice())},
                   {"next", NextLines(run, found, paths)}});
  return WithoutEmpty(std::move(sections));
}

std::vector<const RunFinding*> InReportOrder(const Run& run) {
  std::vector<const RunFinding*> order;
  if (run.findings.empty()) return order;
  const RunFinding* lead = DivergenceBefore(run, run.findings.front());
  if (lead != nullptr) order.push_back(lead);
  for (const RunFinding& found : run.findings) {
    if (&found != lead) order.push_back(&found);
  }
  return order;
}

std::vector<Section> ExplainCoverage(const Run& run) {
  const pb::Summary total = TotalSummary(run);
  Lines gaps;
  for (const pb::Coverage::Gap& gap : total.coverage().unchecked()) {
    if (gap.blinding()) continue;  // BlindPhrase() has it.
    gaps.push_back(absl::StrCat(
        gap.what(),
        gap.count() > 1 ? absl::StrCat(" (", gap.count(), " times)") : "",
        gap.remedy().empty() ? "" : "; ", gap.remedy()));
  }
  Lines problems = run.problems;
  constexpr int kMaxUnfinishedListed = 4;
  int unfinished = 0;
  for (const auto& trace : run.traces) {
    if (trace->summary().finished() || ++unfinished > kMaxUnfinishedListed)
      continue;
    problems.push_back(absl::StrCat(
        trace->path(), " is unfinished: process ", trace->header().pid(),
        " was killed, could not write, or is still running."));
  }
  if (unfinished > kMaxUnfinishedListed) {
    problems.push_back(
        absl::StrCat("In all, ", unfinished, " traces are unfinished."));
  }
  Lines skipped;
  if (total.skipped_updates() > 0) {
    skipped.push_back(Count(total.skipped_updates(), "optimizer step") +
                      ", in all processes together");
  }
  return WithoutEmpty({{"skipped", skipped},
                       {"missed", WrapSentences(gaps)},
                       {"traces", problems}});
}

}  // namespace nanhound
