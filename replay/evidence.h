// Which remedies are worth a run of the slice depends on its values: whether a
// divisor is ever negative, or which mask covers the bad elements. A trace
// holds few of those, so they are copied out of a run in the recorded
// precision.
#ifndef NANHOUND_REPLAY_EVIDENCE_H_
#define NANHOUND_REPLAY_EVIDENCE_H_

#include <ATen/core/Tensor.h>

#include <map>
#include <set>
#include <string>
#include <vector>

#include "proto/trace.pb.h"
#include "replay/dataflow.h"
#include "replay/execution.h"
#include "replay/loaded_slice.h"

namespace nanhound::replay {

// Whether the op's line is in a file of torch, which the user cannot edit.
bool IsInTorch(const pb::Site& site);

// "log" for aten::log, and for an op of its backward formula.
std::string ForwardStem(const pb::Site& site);

// A tensor of zeros and ones that the user's code applies to other values.
struct KnownMask {
  int op = 0;
  at::Tensor is_set;  // Boolean.
  bool was_boolean = false;
};

// The finding and the slice must outlive it. Methods throw as Execution does.
struct Evidence {
  Evidence(const pb::Finding& finding, const LoadedSlice& slice);

  // To be called for each op of the recorded run, before and after it runs.
  void NoteArguments(int index, Execution& run);
  void NoteResult(int index, Execution& run);

  const pb::Op& op(int index) const { return slice.slice().ops(index); }

  const pb::Finding& finding;
  const LoadedSlice& slice;
  Dataflow flow;
  // The origin and the ops that closely feed it, the nearest first.
  std::vector<int> suspects;
  // The embeddings that feed the origin, however remotely.
  std::set<int> lookups;

  // By op, and then as in pb::Op::arguments: the float arguments of suspects
  // that a candidate may be about, and the indices of lookups. Others are
  // undefined.
  std::map<int, std::vector<at::Tensor>> arguments;
  std::map<int, at::Tensor> looked_up;  // The results of `lookups`.
  std::vector<KnownMask> masks;         // The nearest to the origin first.
};

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_EVIDENCE_H_
