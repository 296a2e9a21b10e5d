#include "tracer/finding/slice_cost.h"

#include "absl/algorithm/container.h"

namespace nanhound {
namespace {

Region RegionIn(const Candidate& candidate, const Operand& operand) {
  return RegionOf(operand, candidate.dims.BoxOf(operand, candidate.ranges));
}

bool IsTable(const Candidate& candidate, const Operand* input) {
  return candidate.table_bytes && input == candidate.dims.inputs()[0];
}

// What the op costs whichever other ops join. The origin's tensors are saved
// even where others compute them, and its loads share those blobs.
SliceCost::Bytes FixedBytes(const Candidate& candidate) {
  SliceCost::Bytes bytes{.saved = candidate.table_bytes.value_or(0)};
  for (const Operand* input : candidate.dims.inputs()) {
    if (candidate.is_origin && input->value && !IsTable(candidate, input)) {
      bytes.saved += RegionIn(candidate, *input).bytes();
    }
  }
  for (const Operand* output : candidate.dims.outputs()) {
    const int64_t size = RegionIn(candidate, *output).bytes();
    bytes.written += size;
    if (candidate.is_origin ||
        SavesDraw(candidate.op, *output, candidate.on_chain)) {
      bytes.saved += size;
    }
  }
  return bytes;
}

}  // namespace

OperandList SliceCost::NewLoads(const Candidate& candidate,
                                const SliceChoice& choice) const {
  OperandList inputs;
  if (candidate.is_origin) return inputs;
  for (const Operand* input : candidate.dims.inputs()) {
    if (!input->value || IsTable(candidate, input) ||
        choice.ComputesAll(*input->value)) {
      continue;
    }
    const auto loaded = loads_.find(input->value.get());
    if (loaded == loads_.end() ||
        !absl::c_linear_search(loaded->second, RegionIn(candidate, *input))) {
      inputs.push_back(input);
    }
  }
  return inputs;
}

int64_t SliceCost::LoadedBytes(const Value* value) const {
  int64_t bytes = 0;
  if (const auto loaded = loads_.find(value); loaded != loads_.end()) {
    for (const Region& region : loaded->second) bytes += region.bytes();
  }
  return bytes;
}

SliceCost::Bytes SliceCost::With(const Candidate& candidate,
                                 const SliceChoice& choice) const {
  Bytes bytes = FixedBytes(candidate);
  bytes.saved += bytes_.saved;
  bytes.written += bytes_.written;
  for (const Operand* input : NewLoads(candidate, choice)) {
    bytes.saved += RegionIn(candidate, *input).bytes();
  }
  for (const Operand* output : candidate.dims.outputs()) {
    bytes.saved -= LoadedBytes(output->value.get());
  }
  return bytes;
}

void SliceCost::Add(const Candidate& candidate, const SliceChoice& choice) {
  const Bytes fixed = FixedBytes(candidate);
  bytes_.saved += fixed.saved;
  bytes_.written += fixed.written;
  for (const Operand* input : NewLoads(candidate, choice)) {
    const Value* value = input->value.get();
    const Region region = RegionIn(candidate, *input);
    bytes_.saved += region.bytes();
    loads_[value].push_back(region);
    ForEachWrite(*value, [&](const Value& write) {
      loads_over_[&write].push_back(value);
    });
  }
  for (const Operand* output : candidate.dims.outputs()) {
    for (const Value* value : loads_over_[output->value.get()]) {
      if (!choice.ComputesAll(*value)) continue;
      bytes_.saved -= LoadedBytes(value);
      loads_.erase(value);
    }
  }
}

}  // namespace nanhound
