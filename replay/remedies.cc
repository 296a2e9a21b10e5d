#include "replay/remedies.h"

#include <string>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "proto/base/text.h"
#include "proto/slice.h"
#include "replay/candidate.h"

namespace nanhound::replay {
namespace {

// Remedies that change which ops run, so that no slice can test them.
struct UsualRemedy {
  absl::string_view stems;  // Of forward ops, with spaces between.
  bool in_backward;
  absl::string_view text;
};

constexpr UsualRemedy kUsualRemedies[] = {
    {"_softmax _log_softmax", false,
     "a row that is masked entirely is all -inf, and its softmax is 0 / 0. "
     "Leave empty samples out, or keep one position unmasked."},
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
     "skip such batches."},
    {"std linalg_vector_norm norm", true,
     "the slope of a root is infinite at 0. Write the root out, with an "
     "epsilon under it, as in (x.square().sum() + 1e-8).sqrt()."},
    {"mul", false,
     "0 times an infinity is NaN, as in p * log_p under a mask. Select with "
     "torch.where before the product, or use torch.special.xlogy."},
    {"_ctc_loss _cudnn_ctc_loss", false,
     "a target that is longer than its input has no alignment. Leave such "
     "samples out, or pass zero_infinity=True."},
    {"_linalg_eigh linalg_eig _linalg_svd", true,
     "the gradient divides by the gaps between eigenvalues or singular values, "
     "and two are equal. Add a little noise to the diagonal, or use only the "
     "values."},
};

std::string AdviceOnData(const pb::Finding& finding) {
  if (finding.kind() == pb::KIND_BAD_INPUT) {
    return "a non-finite value comes in. Check the data, the checkpoint and "
           "any "
           "torch.empty that is never filled.";
  }
  return "an index is out of range. Check that labels and ids count from 0, "
         "and that the layer is as wide as the number of classes or tokens.";
}

// Empty if there is none.
std::string UsualAdvice(const pb::Finding& finding,
                        const Diagnosis& diagnosis) {
  const pb::Op& origin = OriginOf(finding.slice());
  const std::string stem = ForwardStem(origin.site());
  if (stem == "_linalg_check_errors") {
    return "the matrix is singular or not positive definite. Look for "
           "duplicate rows, or add a multiple of the identity.";
  }
  if (!diagnosis.reproduced() || !origin.error().empty()) return "";
  if (finding.kind() == pb::KIND_OVERFLOW) {
    if (diagnosis.verdict != Verdict::kOverflow || finding.step() == 0 ||
        OriginImproves(finding.slice(), diagnosis.runs)) {
      return "";
    }
    return "the values outgrow even float32. If they climb step by step, which "
           "`nanhound report` shows, lower the learning rate or clip the "
           "gradients.";
  }
  for (const UsualRemedy& usual : kUsualRemedies) {
    const std::vector<absl::string_view> stems =
        absl::StrSplit(usual.stems, ' ');
    if (usual.in_backward != origin.site().forward_op().empty() &&
        absl::c_linear_search(stems, stem)) {
      return absl::StrCat(usual.text);
    }
  }
  if (RowOf(stem).domain == Domain::kAny) return "";
  return absl::StrCat(
      Printable(stem), " gets a value at which it or its slope is not finite. ",
      "Find where that value comes from, or leave such samples out.");
}

}  // namespace

void AddRemedies(Replayer& replayer, Diagnosis* diagnosis) {
  const pb::Finding& finding = replayer.finding();
  const bool fp32_cures = diagnosis->divergence.has_value();
  if (diagnosis->reproduced()) {
    const absl::StatusOr<std::vector<pb::Remedy>> tested =
        replayer.TestRemedies(fp32_cures);
    if (tested.ok()) {
      diagnosis->remedies.Add(tested->begin(), tested->end());
    } else {
      diagnosis->notes.push_back(absl::StrCat("No remedy could be tested: ",
                                              tested.status().message()));
    }
  }
  std::string advice;
  if (diagnosis->verdict == Verdict::kData) {
    advice = AdviceOnData(finding);
  } else if (!fp32_cures &&
             absl::c_all_of(diagnosis->remedies, [](const pb::Remedy& remedy) {
               return remedy.last_resort();
             })) {
    advice = UsualAdvice(finding, *diagnosis);
  }
  if (advice.empty()) return;
  pb::Remedy& remedy = *diagnosis->remedies.Add();
  remedy.set_kind("usual");
  *remedy.mutable_site() = OriginOf(finding.slice()).site();
  remedy.set_text(
      absl::StrCat(AtLine(remedy.site()), ", ", advice, " (Untested.)"));
}

}  // namespace nanhound::replay
