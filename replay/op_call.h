// A recorded op cannot always be called as it was. A GPU's kernel may not exist
// on the CPU, may refuse another dtype, or may assert and so destroy the CUDA
// context. CallOp() works round each of these.
#ifndef NANHOUND_REPLAY_OP_CALL_H_
#define NANHOUND_REPLAY_OP_CALL_H_

#include <stdexcept>

#include "tracer/ops/op_info.h"

namespace nanhound::replay {

struct CallOptions {
  // Run it on the CPU, where a failed check raises and destroys no context.
  bool on_host = false;
  // If it refuses its dtypes, run it in fp32 and leave the results so. Which
  // dtypes a kernel takes differs between devices.
  bool retry_in_fp32 = false;
  bool portable = false;  // Run its stand-in, if it has one.
};

class BadIndexError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Whether CallOp() has a portable equivalent of this CUDA-only op. It may leave
// out auxiliary results.
bool HasStandIn(const OpInfo& op);

// Like OpInfo::Call, but throws BadIndexError rather than launch a kernel on an
// index that is out of range.
void CallOp(const OpInfo& op, const CallOptions& options, Stack* stack);

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_OP_CALL_H_
