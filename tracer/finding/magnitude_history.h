// An overflow is easier to understand if one can see the values grow towards
// it, and see which other sites are close to their limit.
#ifndef NANHOUND_TRACER_FINDING_MAGNITUDE_HISTORY_H_
#define NANHOUND_TRACER_FINDING_MAGNITUDE_HISTORY_H_

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "proto/options.pb.h"
#include "tracer/tape/tape.h"

namespace nanhound {

// One step in so many is sampled, at least; none if it is 0.
uint32_t SamplingInterval(const pb::Options& options);

// The largest magnitude that each site wrote, at sampled steps, in bounded
// memory. Guarded by the Tracer's lock.
class MagnitudeHistory {
 public:
  explicit MagnitudeHistory(const pb::Options& options);

  // Whether every output of this step is to be measured.
  bool Samples(int64_t step, uint64_t bytes_of_last_step) const;

  // For a settled op of a sampled step.
  void Add(const Op& op);

  // Writes the sites that are `wanted`, and those with the least fp16 headroom.
  void Summarise(absl::FunctionRef<bool(uint64_t site)> wanted,
                 pb::Summary* summary) const;

 private:
  struct Series {
    OpContext context;
    c10::ScalarType dtype = at::kFloat;
    double peak = 0;
    std::vector<std::pair<int64_t, double>> points;
  };

  const std::optional<uint32_t> every_;
  absl::flat_hash_map<uint64_t, Series> sites_;
  bool scaler_in_use_ = false;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_FINDING_MAGNITUDE_HISTORY_H_
