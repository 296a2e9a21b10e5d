#include <ATen/ExpandUtils.h>

#include <cmath>
#include <memory>
#include <optional>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/base/text.h"
#include "proto/dtype.h"
#include "proto/names.h"
#include "proto/print/phrases.h"
#include "replay/candidate.h"

namespace nanhound::replay {
namespace {

// Each target costs up to eight runs of the slice.
constexpr size_t kMaxTargets = 3;
constexpr size_t kMaxMasksTried = 2;

// The argument of a forward op that has to stay within the op's domain.
struct Target {
  pb::Site site;  // The forward op's.
  OpRow row;
  std::vector<Use> uses;
  bool used_in_backward = false;
  at::Tensor values;  // As recorded, at the use nearest to the origin.
  std::string dtype;  // As the user's line sees it, before any autocast.
};

// The open interval of a domain, and a harmless value inside it.
struct Bounds {
  double low = -INFINITY;
  double high = INFINITY;
  double harmless = 0;
};

Bounds BoundsOf(const Target& target) {
  switch (target.row.domain) {
    case Domain::kPositive:
    case Domain::kNonZero:
      return {.low = 0, .harmless = 1};
    case Domain::kAboveMinusOne:
      return {.low = -1};
    case Domain::kAboveOne:
      return {.low = 1, .harmless = 2};
    case Domain::kWithinOne:
      return {.low = -1, .high = 1};
    case Domain::kProbability:
      return {.low = 0, .high = 1, .harmless = 0.5};
    case Domain::kExponent:
    case Domain::kAny:
      break;
  }
  return {.high = std::log(target.values.scalar_type() == at::kHalf
                               ? kFloat16Largest
                               : FindDtype("float32")->largest)};
}

at::Tensor Outside(Domain domain, const Bounds& bounds, const at::Tensor& x) {
  if (domain == Domain::kNonZero) return x.eq(0);
  if (domain == Domain::kExponent) return x.ge(bounds.high);
  return x.le(bounds.low).logical_or(x.ge(bounds.high));
}

bool AnyOf(const at::Tensor& mask) { return mask.any().item().toBool(); }

// ------------------------------------------------------------------ Targets

// Whether an argument of a backward op is what its forward op was given. If
// that op is not in the slice, it is known only as a tensor of the forward
// pass.
bool IsSavedInput(const Evidence& evidence, const Target& target, Use use) {
  const pb::Op& op = evidence.op(use.op);
  const pb::Tensor& tensor = op.arguments(use.argument).tensor();
  const int position = target.row.domain_argument;
  const Dtype* dtype = FindDtype(tensor.dtype());
  if (dtype->largest == 0 || (position > 0 && position != use.argument)) {
    return false;
  }
  const std::optional<int> producer = evidence.flow.Producer(use.op, tensor);
  if (!producer) return !evidence.slice.slice().ancestors_cut();
  const pb::Site& made = evidence.op(*producer).site();
  return made.phase() != pb::BACKWARD && !SameLine(made, target.site);
}

void FindUses(const Evidence& evidence, Target* target) {
  for (int index = 0; index < evidence.slice.slice().ops_size(); ++index) {
    const pb::Op& op = evidence.op(index);
    if (!SameLine(op.site(), target->site)) continue;
    const bool backward = !op.site().forward_op().empty();
    target->used_in_backward |= backward;
    for (int argument = 0; argument < op.arguments_size(); ++argument) {
      if (op.arguments(argument).has_tensor() &&
          (backward ? IsSavedInput(evidence, *target, {index, argument})
                    : argument == target->row.domain_argument)) {
        target->uses.push_back({index, argument});
      }
    }
  }
}

std::string DtypeBeforeAutocast(const Evidence& evidence, Use use) {
  const pb::Op& op = evidence.op(use.op);
  const pb::Tensor& tensor = op.arguments(use.argument).tensor();
  const std::optional<int> producer = evidence.flow.Producer(use.op, tensor);
  if (!producer) return tensor.dtype();
  const pb::Op& cast = evidence.op(*producer);
  return cast.autocast() &&
                 evidence.slice.info(*producer).Has(OpFact::kCopies) &&
                 !cast.arguments().empty() && cast.arguments(0).has_tensor()
             ? cast.arguments(0).tensor().dtype()
             : tensor.dtype();
}

// A whole power has no root in it, so any base will do, but 0 for a negative.
void NarrowDomainOfPower(const pb::Op& op, OpRow* row) {
  for (const pb::Argument& argument : op.arguments()) {
    if (argument.name() != "exponent" || argument.has_tensor()) continue;
    const double exponent = argument.has_integer()
                                ? static_cast<double>(argument.integer())
                                : argument.real();
    if (exponent != std::floor(exponent)) continue;
    row->domain = exponent < 0 ? Domain::kNonZero : Domain::kAny;
  }
}

std::optional<Target> TargetAt(const Evidence& evidence, int index) {
  const pb::Op& op = evidence.op(index);
  const auto recorded = evidence.arguments.find(index);
  Target target = {.site = op.site(), .row = RowOf(ForwardStem(op.site()))};
  NarrowDomainOfPower(op, &target.row);
  if (target.row.domain == Domain::kAny ||
      recorded == evidence.arguments.end()) {
    return std::nullopt;
  }
  FindUses(evidence, &target);
  const auto use = absl::c_find_if(
      target.uses, [&](const Use& other) { return other.op == index; });
  if (use == target.uses.end() || !UserCanReach(evidence, *use)) {
    return std::nullopt;
  }
  target.values = recorded->second[use->argument];
  if (!target.values.defined() || target.values.numel() == 0) {
    return std::nullopt;
  }
  target.dtype = DtypeBeforeAutocast(evidence, *use);
  if (!op.site().forward_op().empty()) {
    target.site.set_op(op.site().forward_op());
    target.site.set_phase(pb::FORWARD);
    target.site.clear_forward_op();
  }
  return target;
}

// --------------------------------------------------------------- Candidates

// "the input x of log".
std::string Operand(const Target& target) {
  const bool second = target.row.domain_argument > 0;
  return absl::StrCat("the ",
                      !second                                 ? "input"
                      : target.row.domain == Domain::kNonZero ? "divisor"
                                                              : "second input",
                      " x of ", Printable(ForwardStem(target.site)));
}

Candidate Changing(const Target& target, std::string kind,
                   const std::string& instruction,
                   std::function<at::Tensor(const at::Tensor&)> change) {
  return {.kind = std::move(kind),
          .site = target.site,
          .text = absl::StrCat(AtLine(target.site), ", ", instruction, "."),
          .uses = target.uses,
          .change = [change = std::move(change)](const c10::IValue& value) {
            return c10::IValue(change(value.toTensor()));
          }};
}

// How far to stay from a bound. Near 1, a smaller margin would round away; near
// 0 in fp16, its reciprocal, which is the gradient of log, would overflow.
std::vector<double> Margins(const Target& target, const Bounds& bounds) {
  const bool near_one = bounds.low != 0 || std::isfinite(bounds.high);
  if (target.dtype == "float16") return {near_one ? 1e-3 : 1e-4};
  if (!near_one) return {1e-8, 1e-6};
  return {target.dtype == "bfloat16" ? 1e-2 : 1e-6};
}

std::string Beside(double bound, absl::string_view sign, double margin) {
  if (bound == 0) return Number(margin);
  return absl::StrCat(Number(bound), " ", sign, " ", Number(margin));
}

Variants Clamps(const Target& target, const Bounds& bounds) {
  Variants variants;
  for (const double margin : Margins(target, bounds)) {
    const double low = bounds.low + margin;
    const double high = bounds.high - margin;
    if (!AnyOf(target.values.lt(low).logical_or(target.values.gt(high)))) {
      continue;
    }
    const std::string limits =
        std::isfinite(high)
            ? absl::StrCat(Beside(bounds.low, "+", margin), ", ",
                           Beside(bounds.high, "-", margin))
            : "min=" + Beside(bounds.low, "+", margin);
    variants.push_back(Changing(
        target, "clamp",
        absl::StrCat("clamp ", Operand(target), ": `x.clamp(", limits, ")`"),
        [=](const at::Tensor& x) { return x.clamp(low, high); }));
  }
  return variants;
}

Variants Epsilons(const Target& target, const Bounds& bounds) {
  Variants variants;
  for (const double margin : Margins(target, bounds)) {
    if (!AnyOf(target.values.lt(margin))) continue;
    variants.push_back(
        Changing(target, "epsilon",
                 absl::StrCat("add an epsilon to ", Operand(target), ": `x + ",
                              Number(margin), "`"),
                 [=](const at::Tensor& x) { return x.add(margin); }));
  }
  return variants;
}

Variants ExponentClamps(const Target& target) {
  // The results leave room for a product or a sum that follows.
  const double limit = target.dtype == "float16" ? 5 : 20;
  if (!AnyOf(target.values.gt(limit))) return {};
  return {Changing(target, "clamp",
                   absl::StrCat("clamp ", Operand(target),
                                ": `x.clamp(max=", Number(limit), ")`"),
                   [=](const at::Tensor& x) { return x.clamp_max(limit); })};
}

Candidate Shift(const Target& target) {
  return Changing(
      target, "shift",
      absl::StrCat("if the results are normalised along the last dimension, "
                   "subtract the largest from ",
                   Operand(target),
                   ": `x - x.amax(-1, keepdim=True).detach()`"),
      [](const at::Tensor& x) { return x.sub(x.amax({-1}, true)); });
}

// The op never sees the elements that it cannot take, and gives 0 for them.
Candidate Guard(const Target& target, const Bounds& bounds) {
  const Domain domain = target.row.domain;
  const auto outside = std::make_shared<at::Tensor>();
  Candidate candidate = Changing(
      target, "mask",
      absl::StrFormat(
          "mask on both sides of the op. For %s, let `ok = %s`; pass "
          "`x.where(ok, 1)` instead, and take `result.where(ok, 0)`",
          Operand(target), domain == Domain::kNonZero ? "x != 0" : "x > 0"),
      [=](const at::Tensor& x) {
        *outside = Outside(domain, bounds, x);
        return x.masked_fill(*outside, 1);
      });
  candidate.change_result = [=](const at::Tensor& result) {
    result.masked_fill_(*outside, 0);
  };
  return candidate;
}

// A mask that the program applies anyway, but too late or to another tensor.
Variants EarlierMasks(const Evidence& evidence, const Target& target,
                      const Bounds& bounds, const at::Tensor& outside) {
  Variants variants;
  for (const KnownMask& mask : evidence.masks) {
    if (variants.size() == kMaxMasksTried) break;
    if (!at::is_expandable_to(mask.is_set.sizes(), outside.sizes())) continue;
    const at::Tensor is_set = mask.is_set.to(outside.device());
    const bool hides_set = AnyOf(outside.logical_and(is_set));
    const at::Tensor hidden = hides_set ? is_set : is_set.logical_not();
    const at::Tensor kept = hidden.logical_not();
    if (AnyOf(outside.logical_and(kept)) || !AnyOf(kept)) continue;
    const pb::Site& user = evidence.op(mask.op).site();
    variants.push_back(Changing(
        target, "mask",
        absl::StrFormat(
            "mask %s before the op: `x.%s(mask%s, %s)`, with the mask that %s "
            "is given at %s",
            Operand(target), hides_set ? "masked_fill" : "where",
            mask.was_boolean ? "" : ".bool()", Number(bounds.harmless),
            Printable(ForwardStem(user)), Place(user.frame())),
        [hidden, harmless = bounds.harmless](const at::Tensor& x) {
          return x.masked_fill(hidden, harmless);
        }));
  }
  return variants;
}

void AddCandidates(const Evidence& evidence, const Target& target,
                   std::vector<Variants>* all) {
  const Domain domain = target.row.domain;
  const Bounds bounds = BoundsOf(target);
  const at::Tensor outside = Outside(domain, bounds, target.values);
  const bool leaves_domain = AnyOf(outside);
  if (leaves_domain) {
    all->push_back(EarlierMasks(evidence, target, bounds, outside));
  }
  if (domain == Domain::kExponent) {
    all->push_back(ExponentClamps(target));
    if (leaves_domain && target.values.dim() > 0)
      all->push_back({Shift(target)});
    return;
  }
  const bool ends_at_zero =
      domain == Domain::kPositive || domain == Domain::kNonZero;
  const bool has_negatives = AnyOf(target.values.lt(0));
  if (domain != Domain::kNonZero || !has_negatives) {
    all->push_back(Clamps(target, bounds));
  }
  if (ends_at_zero && !has_negatives) all->push_back(Epsilons(target, bounds));
  // The recorded backward ops would read the masked result, where the edited
  // program's read the op's own. And addcdiv is not 0 where its quotient is.
  if (ends_at_zero && leaves_domain && !target.used_in_backward &&
      target.row.domain_argument < 2) {
    all->push_back({Guard(target, bounds)});
  }
}

}  // namespace

std::vector<Variants> DomainCandidates(const Evidence& evidence) {
  std::vector<Variants> all;
  std::vector<pb::Site> treated;
  for (const int op : evidence.suspects) {
    const auto on_its_line = [&](const pb::Site& site) {
      return SameLine(site, evidence.op(op).site());
    };
    if (absl::c_any_of(treated, on_its_line)) continue;
    const std::optional<Target> target = TargetAt(evidence, op);
    if (!target) continue;
    const size_t before = all.size();
    AddCandidates(evidence, *target, &all);
    std::erase_if(all,
                  [](const Variants& variants) { return variants.empty(); });
    if (all.size() > before) treated.push_back(target->site);
    if (treated.size() == kMaxTargets) break;
  }
  return all;
}

}  // namespace nanhound::replay
