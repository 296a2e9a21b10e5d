#include "tracer/instability/forward_meter.h"

#include <ATen/ops/sub.h>

#include <algorithm>

#include "tracer/site/site_table.h"

namespace nanhound {

void ForwardMeter::Record(Measure measure, const OpContext& context,
                          const at::Tensor& tensor) {
  if (!IsReadable(tensor) || readings_->IsHalfFull()) return;
  readings_->Add({tensor}, [measure, context, history = history_,
                            step = step_](absl::Span<const double> values) {
    const double value =
        measure == pb::Series::DENOMINATOR ? 1 / values[0] : values[0];
    history->Add({measure, 0, SiteTable::Get().Name(context.own.module)},
                 {step, value}, context);
  });
}

void ForwardMeter::AfterOp(const TracedCall& call, Arguments results) {
  last_op_ = call.context;
  const Reveals reveals = call.kind().info.row().reveals;
  if (reveals == Reveals::kNothing || call.kind().info.is_foreach() ||
      readings_->IsHalfFull()) {
    return;
  }
  const at::Tensor& input = call.arguments[0].toTensor();
  const at::Tensor& output = results[0].toTensor();
  if (!IsReadable(input) || !IsReadable(output)) return;
  switch (reveals) {
    case Reveals::kScores:
      elements_of_scores_ = output.numel();
      break;
    case Reveals::kLargestLogit:
      // Only the positive side counts, since masks are hugely negative.
      if (input.numel() == elements_of_scores_) {
        Record(pb::Series::ATTENTION_LOGIT, call.context,
               input.amax().clamp_min(0));
      }
      break;
    case Reveals::kLogSumOfScores: {
      // Some kernels pad it, and some leave it out.
      const at::Tensor& sums = results[1].toTensor();
      if (IsReadable(sums) && input.dim() == 4 && sums.dim() >= 3 &&
          sums.size(2) >= input.size(2)) {
        Record(pb::Series::ATTENTION_LOGIT, call.context,
               sums.narrow(2, 0, input.size(2)).clamp_min(0));
      }
      break;
    }
    case Reveals::kLogSumOfLogits: {
      if (input.dim() == 0) break;
      // Each logit is that far from its log-probability.
      const int64_t dim = call.arguments[1].toInt();
      Record(pb::Series::LOGIT_DRIFT, last_module_.value_or(call.context),
             at::sub(input.select(dim, 0), output.select(dim, 0))
                 .nan_to_num(0, 0, 0)
                 .mean(at::kFloat));
      break;
    }
    case Reveals::kInverseDenominator:
      Record(pb::Series::DENOMINATOR, call.context,
             results[std::min<size_t>(results.size() - 1, 2)].toTensor());
      break;
    default:
      break;
  }
}

void ForwardMeter::AfterModule(uint32_t module, const at::Tensor& output) {
  if (last_op_.own.module != module || output.numel() == 1) return;
  last_module_ = last_op_;
  Record(pb::Series::ACTIVATION, last_op_, output);
}

}  // namespace nanhound
