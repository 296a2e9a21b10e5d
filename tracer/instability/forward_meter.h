// Measures the forward pass of a sampled step: the modules' outputs, and the
// values inside them that are known to go wrong ahead of the loss. It holds no
// tensor. Its methods throw what torch's ops throw. Not thread-safe.
#ifndef NANHOUND_TRACER_INSTABILITY_FORWARD_METER_H_
#define NANHOUND_TRACER_INSTABILITY_FORWARD_METER_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

#include "tracer/instability/history.h"
#include "tracer/instability/readings.h"
#include "tracer/record/traced_call.h"

namespace nanhound {

class ForwardMeter {
 public:
  // The pointees must outlive it, and what it has queued.
  ForwardMeter(int64_t step, Readings* readings, History* history)
      : step_(step), readings_(readings), history_(history) {}

  void AfterOp(const TracedCall& call, Arguments results);
  // A module that only passes on another's output is left out.
  void AfterModule(uint32_t module, const at::Tensor& output);

 private:
  void Record(Measure measure, const OpContext& context,
              const at::Tensor& tensor);

  const int64_t step_;
  Readings* const readings_;
  History* const history_;
  OpContext last_op_;
  std::optional<OpContext> last_module_;  // Its last op.
  int64_t elements_of_scores_ = 0;        // Of the last batched product.
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_INSTABILITY_FORWARD_METER_H_
