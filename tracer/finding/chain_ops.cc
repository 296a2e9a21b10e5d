#include "tracer/finding/chain_ops.h"

#include <vector>

#include "absl/container/flat_hash_set.h"
#include "tracer/tape/op_part.h"

namespace nanhound {
namespace {

// False if some ops are gone.
bool TraceBack(const SliceRequest& request, ChainOps* chain) {
  std::vector<const Value*> pending;
  absl::flat_hash_set<const Value*> seen;
  const auto follow = [&](const Value& value) {
    ForEachWrite(value, [&](const Value& write) {
      if (write.taint && write.taint->Carries(request.birth) &&
          seen.insert(&write).second) {
        pending.push_back(&write);
      }
    });
  };
  const auto add = [&](const OpPosition& at) {
    chain->ops.try_emplace(at.key(), at);
    for (const Operand* input :
         JoinedOperands(*at.op, at.op->inputs, at.position)) {
      if (Carries(*input, request.birth)) follow(*input->value);
    }
  };
  bool reached_origin = request.last == request.origin;
  if (request.last && request.last_output) {
    chain->sink = OutputRef{request.last, *request.last_output};
    add(OpPosition::Of(*chain->sink));
  } else if (request.last) {
    add({request.last});
  } else if (request.damaged) {
    follow(*request.damaged);
  }
  while (!pending.empty()) {
    const Value& value = *pending.back();
    pending.pop_back();
    const OutputRef ref{value.producer.lock(), value.output};
    if (!ref.op) return false;
    if (!request.last && !chain->sink) chain->sink = ref;
    reached_origin |= ref.op == request.origin;
    add(OpPosition::Of(ref));
  }
  return reached_origin;
}

}  // namespace

ChainOps FindChainOps(const SliceRequest& request) {
  ChainOps chain;
  if (request.birth == nullptr || TraceBack(request, &chain)) return chain;
  chain = {.whole = false};
  if (const auto held = request.birth->evidence.lock()) {
    for (const OutputRef& ref : held->descendants) {
      const OpPosition at = OpPosition::Of(ref);
      chain.ops.try_emplace(at.key(), at);
    }
  }
  return chain;
}

}  // namespace nanhound
