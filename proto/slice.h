// Questions about a recorded slice that need no LibTorch, for the command and
// for replay alike. Pointers and references that they return are into the
// message. Those that take an index, or use one of the slice's, require a valid
// one.
#ifndef NANHOUND_PROTO_SLICE_H_
#define NANHOUND_PROTO_SLICE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "proto/trace.pb.h"

namespace nanhound {

inline constexpr int kMaxOpsOfSlice = 100'000;

struct TensorArgument {
  const pb::Tensor* tensor = nullptr;
  int argument = 0;   // An index into pb::Op::arguments.
  int position = -1;  // In its list; -1 outside one.
};

// In the order that pb::Output::index counts.
std::vector<TensorArgument> TensorArguments(const pb::Op& op);

// Its arguments, loads and outputs.
std::vector<const pb::Tensor*> AllTensors(const pb::Op& op);

// The sizes of what a blob holds: each dimension of stride 0 cut to one
// element.
std::vector<int64_t> StoredSizes(const pb::Tensor& tensor);

// fp16, bf16 and the fp8 dtypes.
bool IsLowDtype(absl::string_view dtype);
bool TouchesLowPrecision(const pb::Op& op);
bool TouchesLowPrecision(const pb::Slice& slice);

bool IsOnHost(const pb::Storage& storage);

// `status`, with a message that first names the op.
absl::Status AboutOp(const pb::Slice& slice, int op,
                     const absl::Status& status);

inline int OriginIndex(const pb::Slice& slice) {
  return static_cast<int>(slice.origin());
}

inline const pb::Op& OriginOf(const pb::Slice& slice) {
  return slice.ops(OriginIndex(slice));
}

const pb::Tensor& TensorAt(const pb::Slice& slice, const pb::Slice::Sink& sink);

// The origin as a slice of its own, which loads the arguments that it saw.
pb::Slice OriginAlone(const pb::Slice& slice);

}  // namespace nanhound

#endif  // NANHOUND_PROTO_SLICE_H_
