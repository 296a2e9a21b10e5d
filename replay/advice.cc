#include "replay/advice.h"

#include <optional>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "proto/base/text.h"
#include "proto/io/fix.h"
#include "proto/print/phrases.h"
#include "replay/slice.h"
#include "tracer/ops/word_set.h"

namespace nanhound::replay {
namespace {

struct Pattern {
  absl::string_view ops;  // In backward, the forward op.
  bool backward;
  absl::string_view remedy;
  bool overflow = false;  // Else a pole or an invalid operation.
};

constexpr absl::string_view kLogOfZero =
    "log is infinite at 0 and NaN below it. Clamp its input, as in "
    "x.clamp_min(1e-8).log(), or use logsigmoid or log_softmax. A torch.where "
    "after it does not protect the backward pass.";
constexpr absl::string_view kDivisionByZero =
    "the divisor can be 0. Keep it away from 0, as in x / d.clamp_min(1e-8), "
    "or "
    "leave such samples out.";
constexpr absl::string_view kEdgeOfDomain =
    "its input reaches or passes -1 or 1. Clamp it, as in "
    "x.clamp(-1 + 1e-6, 1 - 1e-6).";

constexpr Pattern kPatterns[] = {
    {"sqrt rsqrt pow std linalg_vector_norm norm", true,
     "the slope of a root is infinite at 0. Add a small number first, as in "
     "(x + 1e-12).sqrt()."},
    {"sqrt rsqrt pow", false,
     "its input is 0 or negative. Clamp it, as in x.clamp_min(1e-12)."},
    {"_softmax _log_softmax", false,
     "a row that is masked entirely is all -inf, and its softmax is 0 / 0. "
     "Leave "
     "empty samples out, keep one position unmasked, or mask with "
     "torch.finfo(dtype).min."},
    {"nll_loss_forward nll_loss2d_forward", false,
     "if every label is ignored, the loss is the mean of nothing. Skip such "
     "batches, or use reduction=\"sum\" and divide by the number of labels, "
     "clamped to at least 1."},
    {"mean mse_loss smooth_l1_loss huber_loss binary_cross_entropy "
     "binary_cross_entropy_with_logits",
     false,
     "the mean of nothing is NaN. Skip an empty selection, or use "
     "x.sum() / max(x.numel(), 1)."},
    {"var std var_mean std_mean", false,
     "the unbiased variance of one element is 0 / 0. Pass correction=0, or "
     "skip "
     "such batches."},
    {"log log2 log10 log1p", false, kLogOfZero},
    {"log log2 log10 log1p", true, kLogOfZero},
    {"div reciprocal addcdiv", false, kDivisionByZero},
    {"div reciprocal", true, kDivisionByZero},
    {"acos asin atanh", false, kEdgeOfDomain},
    {"acos asin atanh", true, kEdgeOfDomain},
    {"mul", false,
     "0 times an infinity is NaN, as in p * log_p under a mask. Mask with "
     "torch.finfo(dtype).min, or use torch.special.xlogy or torch.where."},
    {"_ctc_loss _cudnn_ctc_loss", false,
     "a target that is longer than its input has no alignment. Leave such "
     "samples out, or pass zero_infinity=True."},
    {"_linalg_eigh linalg_eig _linalg_svd", true,
     "the gradient divides by the gaps between eigenvalues or singular values, "
     "and two are equal. Add a little noise to the diagonal, or use only the "
     "values."},
    {"exp", false,
     "subtract the largest input first, or use logsumexp, softmax or softplus.",
     true},
};

// "add" for aten::add_ and aten::_foreach_add_.
absl::string_view ShortName(absl::string_view op) {
  absl::string_view name = OpFamily(op);
  absl::ConsumePrefix(&name, "aten::");
  absl::ConsumePrefix(&name, "_foreach_");
  return name;
}

std::string Where(const pb::Site& site) { return "At " + FullPlace(site); }

std::string Listed(std::vector<std::string> words) {
  std::string last = std::move(words.back());
  words.pop_back();
  if (words.empty()) return last;
  return absl::StrCat(absl::StrJoin(words, ", "), " and ", last);
}

// The sites of a fix that share a line and a module.
struct Line {
  std::string where;
  std::vector<std::string> ops;
  bool casts = false;
  bool autocast = false;
};

std::string Instruction(const Line& line) {
  std::string text = line.where;
  if (line.ops.empty()) {
    absl::StrAppend(&text,
                    ", keep the tensor in float32 instead of casting it");
  } else {
    absl::StrAppend(
        &text, ", compute ", Listed(line.ops),
        " in float32: call .float() on the inputs",
        line.casts ? " and drop the cast to a lower precision" : "");
  }
  if (line.autocast) {
    absl::StrAppend(
        &text, ", inside `with torch.autocast(device_type, enabled=False):`");
  }
  return text + ".";
}

}  // namespace

std::vector<std::string> HowToApply(const pb::Fix& fix,
                                    const pb::Finding& finding,
                                    const Diagnosis& diagnosis) {
  absl::flat_hash_set<std::string> under_autocast;
  for (const pb::Op& op : finding.slice().ops()) {
    if (op.autocast()) under_autocast.insert(FixKey(op.site()));
  }
  std::vector<Line> lines;
  std::optional<std::string> optimizer;
  for (const pb::Site& site : fix.fp32_sites()) {
    if (site.phase() == pb::OPTIMIZER) {
      optimizer = Place(site.source());
      continue;
    }
    const std::string where = Where(site);
    auto line =
        absl::c_find_if(lines, [&](const Line& l) { return l.where == where; });
    if (line == lines.end()) line = lines.insert(line, {where});
    line->autocast |= under_autocast.contains(FixKey(site));
    if (ShortName(site.op()) == "_to_copy") {
      line->casts = true;
    } else {
      line->ops.push_back(Printable(ShortName(site.op())));
    }
  }

  std::vector<std::string> advice(lines.size());
  absl::c_transform(lines, advice.begin(), Instruction);
  if (!lines.empty()) {
    advice.emplace_back(
        "Pass each float32 result on as it is to the next of these ops, and "
        "cast "
        "back only after the last.");
  }
  if (finding.kind() == pb::KIND_OVERFLOW &&
      finding.site().phase() == pb::BACKWARD && !finding.autocast()) {
    advice.emplace_back(
        "The overflow is in a gradient, which has its parameter's dtype. So "
        "keep these ops' parameters in float32 too, or scale the loss down.");
  }
  if (optimizer) {
    advice.push_back(absl::StrCat(
        "The optimizer step", optimizer->empty() ? "" : " at ", *optimizer,
        " needs float32: keep the parameters, and with them its state, in "
        "float32, and run the forward pass under torch.autocast instead."));
  }
  if (diagnosis.bf16_suffices == true) {
    advice.emplace_back(
        "Alternatively, use bfloat16, which also cures the slice.");
  }
  return advice;
}

std::vector<std::string> Remedies(const pb::Finding& finding,
                                  const Diagnosis& diagnosis) {
  const pb::Site& site = OriginOf(finding.slice()).site();
  const auto untested = [&](absl::string_view remedy) {
    return std::vector<std::string>{
        absl::StrCat(Where(site), ", ", remedy, " (Untested.)")};
  };
  if (finding.kind() == pb::KIND_BAD_INPUT) {
    return untested(
        "a non-finite value comes in. Check the data, the checkpoint and any "
        "torch.empty that is never filled; torch.nan_to_num replaces missing "
        "values.");
  }
  if (diagnosis.verdict == Verdict::kData) {
    return untested(
        "an index is out of range. Check that labels and ids count from 0, and "
        "that the layer is as wide as the number of classes or tokens.");
  }
  if (ShortName(site.op()) == "_linalg_check_errors") {
    return untested(
        "the matrix is singular or not positive definite. Add a small multiple "
        "of the identity, or work in float64.");
  }
  if (!diagnosis.reproduced() || !OriginOf(finding.slice()).error().empty()) {
    return {};
  }
  const bool backward = !site.forward_op().empty();
  const absl::string_view op =
      ShortName(backward ? site.forward_op() : site.op());
  for (const Pattern& pattern : kPatterns) {
    if (pattern.overflow == (finding.kind() == pb::KIND_OVERFLOW) &&
        pattern.backward == backward && IsOneOf(op, pattern.ops)) {
      return untested(pattern.remedy);
    }
  }
  if (diagnosis.verdict == Verdict::kOverflow &&
      finding.kind() == pb::KIND_OVERFLOW && finding.step() > 0 &&
      !OriginImproves(finding.slice(), diagnosis.runs)) {
    return untested(
        "the values outgrow even float32. If they climb step by step, which "
        "`nanhound report` shows, lower the learning rate or clip the "
        "gradients.");
  }
  return {};
}

}  // namespace nanhound::replay
