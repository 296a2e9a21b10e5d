#include "tools/cli/report/value_sections.h"

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "proto/dtype.h"
#include "proto/io/fix.h"
#include "proto/names.h"
#include "proto/print/phrases.h"
#include "tools/cli/report/headline.h"

namespace nanhound {
namespace {

absl::string_view Infix(const std::string& op) {
  if (op == "add") return " + ";
  if (op == "sub") return " - ";
  if (op == "mul") return " * ";
  if (op == "div") return " / ";
  return op == "pow" ? " ** " : "";
}

// "292 * 292" or "log(0)"; empty if the op is not elementwise.
std::string Expression(const pb::Finding& finding) {
  std::vector<pb::Element::Operand> operands;
  for (const pb::Element::Operand& operand : finding.element().operands()) {
    if (operand.name() != "alpha" || operand.value() != 1) {
      operands.push_back(operand);
    }
  }
  if (operands.empty()) return "";
  const std::string op = StemOf(finding.site().op());
  if (operands.size() == 2 && !Infix(op).empty()) {
    const std::string left = Number(operands[0].value());
    const bool needs_brackets = op == "pow" && operands[0].value() < 0;
    return absl::StrCat(needs_brackets ? absl::StrCat("(", left, ")") : left,
                        Infix(op), Number(operands[1].value()));
  }
  const auto argument = [&](std::string* out, const auto& operand) {
    if (operands.size() > 1) absl::StrAppend(out, operand.name(), "=");
    absl::StrAppend(out, Number(operand.value()));
  };
  return absl::StrCat(op, "(", absl::StrJoin(operands, ", ", argument), ")");
}

std::string Arithmetic(const pb::Finding& finding) {
  const pb::Element& element = finding.element();
  const std::string value = Number(element.value());
  if (finding.kind() == pb::KIND_BAD_INPUT) {
    return absl::StrCat("the input holds ", value);
  }
  const std::string expression = Expression(finding);
  const std::string is =
      expression.empty() ? "the result is " : expression + " = ";
  if (finding.kind() == pb::KIND_FP16_RANGE) {
    return absl::StrCat(is, value, ", and float16 ends at ",
                        Number(kFloat16Largest));
  }
  if (!element.has_true_value() || !std::isfinite(element.true_value())) {
    return is + value;
  }
  const std::string truth = Number(element.true_value());
  const Dtype* dtype = FindDtype(finding.dtype());
  if (finding.kind() != pb::KIND_OVERFLOW || dtype == nullptr) {
    return absl::StrCat(is, value, ", but ", truth, " in float64");
  }
  const std::string limit =
      absl::StrCat(dtype->name, " ends at ", Number(dtype->largest));
  if (std::abs(element.true_value()) <= dtype->largest) {
    return absl::StrCat(is, value, ", but ", truth,
                        " in float64: a value inside the op overflowed, as ",
                        limit);
  }
  return absl::StrCat(expression.empty() ? "the true result is " : is, truth,
                      ", and ", limit);
}

std::string Whereabouts(const pb::Element& element) {
  std::string text = "a single number";
  if (element.sizes_size() > 0) {
    uint64_t elements = 1;
    for (const int64_t size : element.sizes()) elements *= size;
    text = absl::StrCat(element.bad(), " of ", Count(elements, "element"),
                        element.bad() == 1 ? ", at " : ", such as ",
                        Brackets(element.index()), " of ",
                        Brackets(element.sizes()));
  }
  if (!element.inputs_finite()) return text;
  if (element.operands_size() == 1) return text + "; the input is finite";
  return absl::StrCat(text, element.operands_size() == 2 ? "; both" : "; all",
                      " inputs are finite");
}

// Each of these ops has only one way to turn an infinity into a NaN, so the
// report can name it without seeing the operands.
absl::string_view HowInfBecameNan(const std::string& op) {
  if (op == "mul") return " (inf * 0)";
  if (op == "div") return " (inf / inf)";
  return op == "add" || op == "sub" ? " (inf - inf)" : "";
}

PathStep OpStep(const std::string& value, const pb::Site& site) {
  PathStep step = {value, site.module(), ShortOp(site.op()), &site};
  if (step.where.empty()) step.where = SitePlace(site);
  return step;
}

void AppendEnd(const pb::Finding& finding, std::vector<PathStep>& steps) {
  const pb::Damage& damage = finding.damage();
  if (damage.type() == pb::Damage::VANISHED && damage.has_site()) {
    steps.push_back(OpStep("finite", damage.site()));
  } else if (damage.type() == pb::Damage::OP_ERROR ||
             damage.type() == pb::Damage::DEVICE_ASSERT) {
    steps.push_back(OpStep("error", finding.failure().has_site()
                                        ? finding.failure().site()
                                        : damage.site()));
  } else if (!DamagedThing(damage).empty()) {
    const std::string worst = WorstValue(damage.census());
    steps.push_back(
        {worst.empty() ? steps.back().value : worst, DamagedThing(damage)});
  }
}

}  // namespace

std::vector<std::string> ValueLines(const pb::Finding& finding) {
  if (!finding.has_element()) return {};
  return {Arithmetic(finding), Whereabouts(finding.element())};
}

std::map<int64_t, double> OriginHistory(const RunFinding& found) {
  const pb::Site& origin = found.finding.site();
  std::map<int64_t, double> samples;
  for (const pb::History& history : found.trace->summary().history()) {
    const pb::Site& site = history.site();
    if (FixKey(site) != FixKey(origin) || site.op() != origin.op() ||
        site.phase() != origin.phase() || site.node() != origin.node()) {
      continue;
    }
    for (int i = 0; i < std::min(history.steps_size(), history.max_abs_size());
         ++i) {
      const double value = history.max_abs(i);
      if (!std::isfinite(value) || value <= 0) continue;
      double& largest = samples[history.steps(i)];
      largest = std::max(largest, value);
    }
  }
  return samples;
}

std::vector<PathStep> PathSteps(const pb::Finding& finding) {
  std::vector<PathStep> steps;
  const pb::Hop* before = nullptr;
  for (const pb::Hop& hop : finding.path()) {
    if (hop.hops_left_out_before() > 0) {
      steps.push_back({"...", Count(hop.hops_left_out_before(), "more op")});
    }
    PathStep step =
        OpStep(hop.integer() ? "int" : WorstValue(hop.census()), hop.site());
    if (step.value.empty()) step.value = "?";
    if (before != nullptr) {
      if (hop.hops_left_out_before() == 0 && hop.census().nan() > 0 &&
          before->census().nan() == 0 &&
          !WorstValue(before->census()).empty()) {
        absl::StrAppend(&step.what, HowInfBecameNan(StemOf(hop.site().op())));
      }
      if (hop.site().phase() != before->site().phase()) {
        absl::StrAppend(&step.what, ", ", Name(hop.site().phase()));
      }
      if (hop.step() != before->step()) {
        absl::StrAppend(&step.what, ", step ", hop.step());
      }
    }
    steps.push_back(step);
    before = &hop;
  }
  if (!steps.empty()) AppendEnd(finding, steps);
  return steps;
}

}  // namespace nanhound
