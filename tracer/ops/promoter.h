// Running an op at another precision. The tracer applies a fix with this code,
// and replay searches for one with it, so the two cannot disagree.
#ifndef NANHOUND_TRACER_OPS_PROMOTER_H_
#define NANHOUND_TRACER_OPS_PROMOTER_H_

#include <ATen/core/Tensor.h>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "tracer/ops/op_info.h"

namespace nanhound {

// fp16, bf16 and the fp8 dtypes.
inline bool IsLowPrecision(c10::ScalarType dtype) {
  return dtype == at::kHalf || dtype == at::kBFloat16 ||
         c10::isFloat8Type(dtype);
}

// Rewrites the arguments that name dtypes, to go with tensors that were cast.
void MapDtypeArguments(const OpInfo& op,
                       absl::FunctionRef<c10::ScalarType(c10::ScalarType)> map,
                       Stack* stack);

// Replaces each tensor that the op writes with a copy, in `stack`.
void CloneWrittenArguments(const OpInfo& op, Stack* stack);

// What native_dropout gives for `arguments` when it draws `mask`.
at::Tensor DropoutWithMask(Arguments arguments, const at::Tensor& mask);

// What a PortableOp::kScaledProduct gives in fp32, or in fp64 on fp64 matrices.
// Its own kernels take only fp8. Throws unless there is one scale for each
// matrix, or for each row of the first and column of the second.
at::Tensor ScaledProduct(const OpInfo& op, Arguments arguments);

// Runs chosen ops in fp32 and leaves every visible dtype as it was. The fp32
// result is kept as a shadow of the visible one, for later promoted ops to
// read. A shadow element counts only while it rounds to the visible element, so
// writes by anyone else need no notice. Shadows do not keep their tensors
// alive. Thread-safe.
class Promoter {
 public:
  // Runs the op as it is, like OpInfo::Call.
  using Call = absl::FunctionRef<void(Stack*)>;

  // Replaces the arguments in `stack` with the results. Returns false if it had
  // to run the op as it is: nothing in it is of low precision, it draws random
  // numbers (dropout aside), or it has no fp32 kernel. Throws what the op
  // throws, unless fp32 makes it succeed.
  bool Run(const OpInfo& op, Stack* stack, Call call);

  // Whether the op updates a shadowed tensor in place. Callers promote such an
  // op as well: in plain PyTorch, an fp32 tensor stays fp32.
  bool UpdatesShadow(const OpInfo& op, Arguments arguments);

  // What a promoted op reads for `tensor`.
  at::Tensor Widen(const at::Tensor& tensor);

  // Writes the fp32 tensor `wide` into `visible` and its shadow.
  void Store(const at::Tensor& wide, const at::Tensor& visible);

  bool HasShadow(const at::Tensor& tensor) {
    return ShadowOf(tensor).defined();
  }

 private:
  struct Shadow {
    c10::weak_intrusive_ptr<c10::StorageImpl> owner;
    at::Tensor elements;  // One for each of the storage's.
  };

  // Undefined if there is none.
  at::Tensor ShadowOf(const at::Tensor& tensor);
  c10::IValue Narrow(const c10::IValue& wide, const c10::IValue& plain);

  absl::Mutex mutex_;
  absl::flat_hash_map<const c10::StorageImpl*, Shadow> shadows_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_OPS_PROMOTER_H_
