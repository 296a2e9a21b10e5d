#include "replay/kernel_check.h"

#include <ATen/ops/empty_like.h>

#include <algorithm>
#include <exception>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "proto/base/status_macros.h"
#include "proto/slice.h"
#include "replay/error_cause.h"
#include "replay/measure.h"
#include "replay/op_call.h"
#include "tracer/ops/argument_codec.h"

namespace nanhound::replay {
namespace {

constexpr double kRoundingsOfInexactKernel = 8;
// A sum in fp32 rounds at each term, where one in 16 bits rounds only at its
// end. TF32's rounding is 2^-11.
constexpr double kRoundingOfFloatKernel = 0x1p-18;

double KernelRounding(c10::ScalarType dtype) {
  return std::max(RoundingOf(DtypeName(dtype)), kRoundingOfFloatKernel);
}

bool IsWorthChecking(const pb::Op& op, const OpInfo& info) {
  if (op.outputs().empty() || op.outputs(0).in_place() ||
      op.outputs(0).index() != 0 || !op.generator_state().empty()) {
    return false;
  }
  const std::string& dtype = op.outputs(0).tensor().dtype();
  return (dtype == "float32" || IsLowDtype(dtype)) &&
         info.type() == OpInfo::Type::kCompute && !info.is_pointwise() &&
         !info.is_foreach() && !info.Has(OpFact::kCopies) &&
         !info.Has(OpFact::kRearranges) &&
         absl::c_any_of(TensorArguments(op), [&](const TensorArgument& in) {
           return in.tensor->dtype() == "float32" ||
                  IsLowDtype(in.tensor->dtype());
         });
}

// The op's first result in `wide`, rounded to `dtype`. With `perturbed`, each
// float input is first off by up to one rounding of its own.
at::Tensor WideResult(const OpInfo& info, Stack stack, c10::ScalarType wide,
                      c10::ScalarType dtype, bool perturbed) {
  MapDtypeArguments(
      info,
      [&](c10::ScalarType other) {
        return c10::isFloatingType(other) ? wide : other;
      },
      &stack);
  for (c10::IValue& argument : stack) {
    argument = MapTensors(argument, [&](const at::Tensor& tensor) {
      if (!tensor.is_floating_point()) return tensor.clone();
      at::Tensor copy = tensor.to(wide, /*non_blocking=*/false, /*copy=*/true);
      if (!perturbed) return copy;
      const double share = KernelRounding(tensor.scalar_type());
      return copy.mul_(at::empty_like(copy).uniform_(1 - share, 1 + share));
    });
  }
  CallOp(info, {.portable = true}, &stack);
  return TensorsOf(stack).at(0).to(dtype);
}

// Empty if it is as exact as its dtype allows. It throws what the op throws.
std::optional<pb::Comparison::Kernel> CheckCall(const pb::Op& op,
                                                const OpInfo& info,
                                                const Stack& arguments,
                                                const at::Tensor& result) {
  const c10::ScalarType dtype = result.scalar_type();
  const c10::ScalarType wide =
      TouchesLowPrecision(op) ? at::kFloat : at::kDouble;
  const auto wide_result = [&](bool perturbed) {
    return WideResult(info, arguments, wide, dtype, perturbed).view_as(result);
  };
  const at::Tensor truth = wide_result(false);
  const double error = Measure(result, truth).relative_error;
  double noise = KernelRounding(dtype);
  if (!(error > kRoundingsOfInexactKernel * noise)) return std::nullopt;
  // A result that cancels is sensitive, whatever the kernel.
  noise = std::max(noise, Measure(wide_result(true), truth).relative_error);
  if (error <= kRoundingsOfInexactKernel * noise) return std::nullopt;
  pb::Comparison::Kernel kernel;
  *kernel.mutable_site() = op.site();
  kernel.set_dtype(DtypeName(dtype));
  kernel.set_error(error);
  kernel.set_noise(noise);
  kernel.set_in_reference(!TouchesLowPrecision(op) || !info.can_change_dtype());
  return kernel;
}

// The first call at each line and shape.
std::set<int> CallsToCheck(const LoadedSlice& loaded) {
  std::set<std::string> seen;
  std::set<int> calls;
  for (int index = 0; index < loaded.slice().ops_size(); ++index) {
    const pb::Op& op = loaded.slice().ops(index);
    if (IsWorthChecking(op, loaded.info(index)) &&
        seen.insert(absl::StrCat(
                        LineKey(op.site()), "|",
                        absl::StrJoin(op.outputs(0).tensor().sizes(), ",")))
            .second) {
      calls.insert(index);
    }
  }
  return calls;
}

// Empty unless it is a result that the graph's kernels get wrong.
std::optional<pb::Comparison::Kernel> CheckCompiledResult(
    const LoadedSlice& loaded, const StepRuns& runs, int number) {
  const pb::Slice::Subject& subject = loaded.slice().subjects(number);
  const std::optional<double> of_step = runs.profile().NoiseOf(number);
  const int op = static_cast<int>(subject.op());
  if (!of_step) return std::nullopt;
  const pb::Op& maker = loaded.slice().ops(op);
  if (loaded.info(op).has_scratch() &&
      maker.outputs(0).tensor().storage() != subject.tensor().storage()) {
    return std::nullopt;
  }
  const double noise = std::max(
      {*of_step, RoundingOf(subject.tensor().dtype()), kRoundingOfFloatKernel});
  if (!(subject.kernel_error() > kRoundingsOfInexactKernel * noise))
    return std::nullopt;
  pb::Comparison::Kernel kernel;
  *kernel.mutable_site() = maker.site();
  kernel.mutable_site()->set_op(subject.name().empty() ? "a compiled kernel"
                                                       : subject.name());
  kernel.set_dtype(subject.tensor().dtype());
  kernel.set_error(subject.kernel_error());
  kernel.set_noise(noise);
  kernel.set_in_reference(true);
  return kernel;
}

}  // namespace

absl::StatusOr<KernelCheck> CheckKernels(LoadedSlice& loaded, StepRuns& runs) {
  Execution execution(loaded, {});
  const std::set<int> calls = CallsToCheck(loaded);
  std::set<std::string> unchecked;
  std::map<std::string, pb::Comparison::Kernel> worst;
  const auto add = [&](const std::optional<pb::Comparison::Kernel>& kernel) {
    if (!kernel) return;
    pb::Comparison::Kernel& known = worst[LineKey(kernel->site())];
    if (kernel->error() > known.error()) known = *kernel;
  };
  for (int index = 0; !calls.empty() && index <= *calls.rbegin(); ++index) {
    const pb::Op& op = loaded.slice().ops(index);
    const OpInfo& info = loaded.info(index);
    NANHOUND_RETURN_IF_ERROR(runs.Step(execution, index));
    if (!calls.contains(index)) continue;
    // It would misread a workspace that is laid out for another dtype.
    if (info.Has(OpFact::kReadsWorkspace)) {
      unchecked.insert(info.name());
      continue;
    }
    NANHOUND_ASSIGN_OR_RETURN(const Stack arguments, execution.LastArguments());
    try {
      add(CheckCall(op, info, arguments, execution.Visible(0)));
    } catch (const std::exception&) {
      unchecked.insert(info.name());
    }
  }
  // What follows from a wrong result is wrong too, so only the first is named.
  std::map<uint32_t, pb::Comparison::Kernel> compiled;  // By op.
  for (int i = 0; i < loaded.slice().subjects_size(); ++i) {
    if (auto kernel = CheckCompiledResult(loaded, runs, i))
      compiled.try_emplace(loaded.slice().subjects(i).op(), *std::move(kernel));
  }
  if (!compiled.empty()) add(compiled.begin()->second);
  KernelCheck check{.unchecked = {unchecked.begin(), unchecked.end()}};
  for (auto& [site, kernel] : worst) check.inexact.push_back(std::move(kernel));
  absl::c_stable_sort(check.inexact, [](const auto& a, const auto& b) {
    return a.error() > b.error();
  });
  return check;
}

}  // namespace nanhound::replay
