// By the time a spike is known, the tensors that made it are gone. So for a
// batch that a DataLoader made, this keeps each sample's share of the loss: a
// few numbers, which are read only after a spike. Its methods throw what
// torch's ops throw. Not thread-safe.
#ifndef NANHOUND_TRACER_INSTABILITY_SAMPLE_LOSSES_H_
#define NANHOUND_TRACER_INSTABILITY_SAMPLE_LOSSES_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "tracer/instability/readings.h"
#include "tracer/record/traced_call.h"
#include "tracer/tracer.h"

namespace nanhound {

struct Culprits {
  SharedSamples batch;  // Null if it is not known.
  std::vector<int64_t> rows;
  bool few = false;  // Else they are the whole batch.
};

// Of one forward pass.
class SampleLosses {
 public:
  // Whether the op may reduce the samples' losses to one number.
  static bool MayReduce(const OpTraits& op);

  // For the next pass.
  SampleLosses Next() const;

  // For an op of the pass. True if it reads a batch.
  bool LookForBatch(Arguments arguments, Tracer& tracer);
  // For one that may reduce.
  void AfterOp(const TracedCall& call, Arguments results, Tracer& tracer);

  size_t batch_size() const { return batch_ ? batch_->indices.size() : 0; }
  // `usual` is a pass with no spike. It waits for the device.
  absl::StatusOr<Culprits> FindCulprits(const SampleLosses& usual,
                                        Readings& readings) const;

 private:
  SharedSamples batch_;
  // A loop may still compute metrics on that batch after its backward pass.
  SharedSamples of_last_pass_;
  bool has_samples_first_ = false;  // In the latest read of the batch.
  bool has_several_batches_ = false;
  std::vector<at::Tensor> terms_;  // Each has a value for each sample.
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_INSTABILITY_SAMPLE_LOSSES_H_
