// What an op's record says about why it failed. These need the Tracer's lock.
#ifndef NANHOUND_TRACER_FINDING_FAILURE_FACTS_H_
#define NANHOUND_TRACER_FINDING_FAILURE_FACTS_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "proto/trace.pb.h"
#include "tracer/tape/tape.h"

namespace nanhound {

// All but the site, the exception's type and the kernels.
pb::Failure FactsOf(const Op& op);

// An input of the failed op and an index in it, such that the op fails on any
// part of the batch that holds this element. The input is null if none is
// known.
std::pair<const Operand*, std::vector<int64_t>> FaultyElementOf(const Op& op);

// The bad index argument, as its guard saved it, if its device is lost.
absl::flat_hash_map<const Operand*, at::Tensor> RescuedIndices(const Op& op);

// The operand's dtype, and the op that gave it that.
pb::Failure::DtypeSource DtypeSourceOf(const Operand& operand,
                                       const std::string& name);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_FINDING_FAILURE_FACTS_H_
