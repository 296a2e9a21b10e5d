#include <ATen/ScalarOps.h>
#include <ATen/ops/eye.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/base/text.h"
#include "proto/dtype.h"
#include "proto/print/phrases.h"
#include "proto/slice.h"
#include "replay/candidate.h"
#include "replay/measure.h"

namespace nanhound::replay {
namespace {

// Constants of each sort to try. Each costs up to three runs of the slice.
constexpr size_t kMaxConstants = 2;
// A mask constant that fits fp16 with any score added, and whose exp is 0.
constexpr double kModestMask = -1e4;
constexpr double kEpsilons[] = {1e-6, 1e-4, 1e-3};

// `number`, in the form in which the op takes `old`.
c10::IValue AsArgument(const c10::IValue& old, double number) {
  if (old.isTensor()) return at::native::wrapped_scalar_tensor(number);
  return number;
}

// The dtype of the op's first result, or failing that of its first tensor.
const Dtype& WorkingDtype(const pb::Op& op) {
  if (!op.outputs().empty()) return *FindDtype(op.outputs(0).tensor().dtype());
  for (const pb::Argument& argument : op.arguments()) {
    if (argument.has_tensor()) return *FindDtype(argument.tensor().dtype());
    if (const Dtype* dtype = FindDtype(argument.dtype())) return *dtype;
  }
  return *FindDtype("float32");
}

// Every argument of the slice that is the same tensor as `use`, with the same
// values, or the same number.
std::vector<Use> UsesOfValue(const Evidence& evidence, Use use) {
  const pb::Argument& wanted = evidence.op(use.op).arguments(use.argument);
  std::vector<Use> uses;
  for (int op = 0; op < evidence.slice.slice().ops_size(); ++op) {
    for (int i = 0; i < evidence.op(op).arguments_size(); ++i) {
      const pb::Argument& argument = evidence.op(op).arguments(i);
      if (argument.value_case() != wanted.value_case()) continue;
      if (wanted.has_tensor()
              ? argument.tensor().storage() == wanted.tensor().storage() &&
                    evidence.flow.Producer(op, wanted.tensor()) ==
                        evidence.flow.Producer(use.op, wanted.tensor())
              : argument.real() == wanted.real()) {
        uses.push_back({op, i});
      }
    }
  }
  return uses;
}

Candidate At(const Evidence& evidence, int op, std::string kind,
             const std::string& instruction) {
  const pb::Site& site = evidence.op(op).site();
  return {.kind = std::move(kind),
          .site = site,
          .text = absl::StrCat(AtLine(site), ", ", instruction, ".")};
}

Candidate OtherConstant(const Evidence& evidence, Use use, std::string kind,
                        const std::string& instruction, double number) {
  Candidate candidate = At(evidence, use.op, std::move(kind), instruction);
  candidate.uses = UsesOnLine(evidence, use);
  candidate.change = [=](const c10::IValue& old) {
    return AsArgument(old, number);
  };
  return candidate;
}

// Whether the argument is a tensor with -inf in it that the op adds to scores.
// Such a mask may have been made long before the slice began.
bool IsAddedMask(const Evidence& evidence, Use use) {
  const pb::Op& op = evidence.op(use.op);
  const pb::Census& census = op.arguments(use.argument).tensor().census();
  const OpInfo& info = evidence.slice.info(use.op);
  return census.neg_inf() > 0 && census.nan() == 0 && info.Has(OpFact::kAdds) &&
         !info.Has(OpFact::kDiscards) && TensorArguments(op).size() > 1 &&
         UserCanReach(evidence, use);
}

Variants MaskConstants(const Evidence& evidence, Use use) {
  const pb::Op& op = evidence.op(use.op);
  const Dtype& dtype = WorkingDtype(op);
  const bool is_tensor = IsAddedMask(evidence, use);
  if (dtype.largest == 0 || (!is_tensor && IsInTorch(op.site()))) return {};
  const double old = is_tensor ? -INFINITY : op.arguments(use.argument).real();
  Variants variants;
  for (const double number : {-dtype.largest, kModestMask}) {
    if (!(old < number)) continue;
    const std::string code =
        number == kModestMask
            ? "-1e4"
            : absl::StrCat("torch.finfo(torch.", dtype.name, ").min");
    Candidate& candidate = variants.emplace_back(OtherConstant(
        evidence, use, "mask_constant",
        is_tensor
            ? absl::StrCat("take -inf out of the mask x that is added: "
                           "`x.clamp(min=",
                           code, ")`")
            : absl::StrCat("mask with `", code, "` in place of ", Number(old)),
        number));
    candidate.changes_mask = true;
    if (!is_tensor) continue;
    candidate.change = [=](const c10::IValue& mask) {
      return c10::IValue(mask.toTensor().clamp_min(number));
    };
  }
  return variants;
}

Variants LargerEpsilons(const Evidence& evidence, Use use) {
  const pb::Op& op = evidence.op(use.op);
  const pb::Argument& argument = op.arguments(use.argument);
  const std::string& name = argument.name();
  const bool is_added = evidence.slice.info(use.op).Has(OpFact::kAdds) &&
                        (name == "other" || name == "scalar");
  const double old = argument.real();
  if (!(is_added || name == "eps" || name == "epsilon" || name == "min") ||
      !(old > 0 && old <= 1e-4)) {
    return {};
  }
  const std::string which = !IsInTorch(op.site()) ? "the epsilon"
                            : op.site().phase() == pb::OPTIMIZER
                                ? "the optimizer's `eps`"
                                : "the `eps` of what this calls";
  // In fp16 the reciprocal of a smaller one overflows.
  const double least = WorkingDtype(op).name == "float16" ? 1e-4 : 0;
  Variants variants;
  for (const double number : kEpsilons) {
    if (number < 2 * old || number < least) continue;
    variants.push_back(
        OtherConstant(evidence, use, "epsilon",
                      absl::StrCat("raise ", which, " from ", Number(old),
                                   " to ", Number(number)),
                      number));
  }
  return variants;
}

using ConstantRule = Variants (*)(const Evidence&, Use);

void AddConstants(const Evidence& evidence, ConstantRule rule,
                  std::vector<Variants>* all) {
  std::vector<pb::Site> treated;
  for (const int op : evidence.suspects) {
    const pb::Site& site = evidence.op(op).site();
    const auto on_its_line = [&](const pb::Site& other) {
      return SameLine(site, other);
    };
    // The constants of a backward formula are not the user's.
    if (!site.forward_op().empty() || absl::c_any_of(treated, on_its_line)) {
      continue;
    }
    for (int i = 0; i < evidence.op(op).arguments_size(); ++i) {
      Variants variants = rule(evidence, {op, i});
      if (variants.empty()) continue;
      all->push_back(std::move(variants));
      treated.push_back(site);
      if (treated.size() == kMaxConstants) return;
    }
  }
}

// For a matrix that is singular, or not positive definite.
Variants Jitters(const Evidence& evidence) {
  Variants variants;
  for (const auto& [op, arguments] : evidence.arguments) {
    if (!evidence.slice.info(op).Has(OpFact::kFactorises) ||
        arguments.empty() || !arguments[0].defined() || !variants.empty() ||
        !UserCanReach(evidence, {op, 0})) {
      continue;
    }
    for (const double number : kEpsilons) {
      Candidate& candidate = variants.emplace_back(
          At(evidence, op, "epsilon",
             absl::StrCat("add to the diagonal of the matrix x: `x + ",
                          Number(number),
                          " * torch.eye(x.shape[-1], device=x.device)`")));
      candidate.uses = UsesOnLine(evidence, {op, 0});
      candidate.change = [=](const c10::IValue& value) {
        const at::Tensor& x = value.toTensor();
        return c10::IValue(x.add(at::eye(x.size(-1), x.options()), number));
      };
    }
  }
  return variants;
}

// The scale by which the op `scaling` divides or multiplies, moved by `factor`.
Variants OtherScale(const Evidence& evidence, int scaling, double factor) {
  const pb::Op& op = evidence.op(scaling);
  const absl::string_view stem = evidence.slice.info(scaling).stem();
  if ((stem != "div" && stem != "mul") || op.arguments_size() < 2 ||
      !(op.arguments(1).has_tensor() || op.arguments(1).has_real())) {
    return {};
  }
  const bool divides = stem == "div";
  Candidate candidate =
      At(evidence, scaling, "scale",
         absl::StrFormat(
             "the scale does not bring this tensor into range. Make the %s %s "
             "times %s, here and where the scaling is undone. To hold at every "
             "step, it has to come from the tensor's own largest magnitude",
             divides ? "divisor" : "factor", Number(factor),
             divides ? "larger" : "smaller"));
  candidate.uses = UsesOfValue(evidence, {scaling, 1});
  const double times = divides ? factor : 1 / factor;
  candidate.change = [=](const c10::IValue& old) {
    if (!old.isTensor()) return c10::IValue(old.toDouble() * times);
    const at::Tensor& scale = old.toTensor();
    return IsRealTensor(scale)
               ? c10::IValue(scale.mul(times))
               : AsArgument(old, scale.item().toDouble() * times);
  };
  return {std::move(candidate)};
}

// For an origin that casts a value to a dtype that cannot hold it.
void AddCastCandidates(const Evidence& evidence, std::vector<Variants>* all) {
  const int origin = evidence.suspects.front();
  const pb::Op& op = evidence.op(origin);
  const std::vector<TensorArgument> tensors = TensorArguments(op);
  const auto recorded = evidence.arguments.find(origin);
  if (!evidence.slice.info(origin).Has(OpFact::kCopies) || tensors.empty() ||
      recorded == evidence.arguments.end() || !op.site().forward_op().empty()) {
    return;
  }
  const Use source = {origin, tensors.back().argument};
  const Dtype& dtype = WorkingDtype(op);
  const double largest = dtype.largest;
  const double reached = Measure(recorded->second[source.argument]).max_abs;
  if (largest == 0 || reached <= largest || !UserCanReach(evidence, source)) {
    return;
  }
  const std::optional<int> scaling =
      evidence.flow.Producer(origin, *tensors.back().tensor);
  if (dtype.bytes == 1 && scaling && !IsInTorch(evidence.op(*scaling).site())) {
    // A power of two, so that the other elements round as they did.
    const double factor = std::exp2(std::ceil(std::log2(reached / largest)));
    all->push_back(OtherScale(evidence, *scaling, factor));
  }
  Candidate clamp =
      At(evidence, origin, "clamp",
         absl::StrFormat(
             "clamp the value x that is cast to %s: `x.clamp(-%s, %s)`",
             dtype.name, Number(largest), Number(largest)));
  clamp.uses = UsesOnLine(evidence, source);
  // The line may also cast to other dtypes.
  std::erase_if(clamp.uses, [&](const Use& use) {
    return &WorkingDtype(evidence.op(use.op)) != &dtype;
  });
  clamp.change = [=](const c10::IValue& x) {
    return c10::IValue(x.toTensor().clamp(-largest, largest));
  };
  all->push_back({std::move(clamp)});
}

// A vector of zeros has no direction, so each norm magnifies its gradient.
Variants FilledRows(const Evidence& evidence, int op, const at::Tensor& rows) {
  const auto found = evidence.arguments.find(op);
  if (rows.dim() < 2 || found == evidence.arguments.end() ||
      found->second.size() < 2 || !found->second[1].defined()) {
    return {};
  }
  const at::Tensor used = rows.ne(0).any(-1);
  const at::Tensor ids =
      found->second[1].to(used.device()).masked_select(used.logical_not());
  if (ids.numel() == 0 || ids.numel() == used.numel()) return {};
  const at::Tensor mean =
      rows.flatten(0, -2).index({used.flatten()}).to(at::kFloat).mean(0);
  const int64_t id = ids[0].item().toLong();
  Candidate candidate = At(
      evidence, op, "initialise",
      absl::StrFormat(
          "row %d of the embedding is all zeros%s. Give it the mean "
          "of the other rows: `weight.data[%d] = "
          "weight.data.mean(0)`",
          id, ids.ne(id).any().item().toBool() ? ", as others are" : "", id));
  candidate.corrects_data = true;
  candidate.uses = {{op, 0}};
  candidate.change_result = [=](const at::Tensor& result) {
    result.copy_(result.where(used.unsqueeze(-1), mean.to(result.dtype())));
  };
  return {std::move(candidate)};
}

Variants ReplacedInput(const Evidence& evidence) {
  const int origin = evidence.suspects.front();
  const pb::Op& op = evidence.op(origin);
  for (int i = 0; i < op.arguments_size(); ++i) {
    if (WorstValue(op.arguments(i).tensor().census()).empty()) continue;
    Candidate candidate = At(
        evidence, origin, "replace",
        "if the non-finite values that come in stand for missing data, replace "
        "them where they are loaded: `x.nan_to_num(0, 0, 0)`");
    candidate.uses = UsesOfValue(evidence, {origin, i});
    candidate.change = [](const c10::IValue& x) {
      return c10::IValue(x.toTensor().nan_to_num(0, 0, 0));
    };
    return {std::move(candidate)};
  }
  return {};
}

}  // namespace

std::vector<Variants> ValueCandidates(const Evidence& evidence) {
  if (evidence.finding.kind() == pb::KIND_BAD_INPUT) {
    return {ReplacedInput(evidence)};
  }
  std::vector<Variants> all;
  AddCastCandidates(evidence, &all);
  for (const auto& [op, rows] : evidence.looked_up) {
    all.push_back(FilledRows(evidence, op, rows));
  }
  AddConstants(evidence, MaskConstants, &all);
  AddConstants(evidence, LargerEpsilons, &all);
  all.push_back(Jitters(evidence));
  return all;
}

}  // namespace nanhound::replay
