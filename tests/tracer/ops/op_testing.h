#ifndef NANHOUND_TESTS_TRACER_OPS_OP_TESTING_H_
#define NANHOUND_TESTS_TRACER_OPS_OP_TESTING_H_

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "tracer/ops/op_info.h"

namespace nanhound {

// `name` is as in "aten::mul.Tensor".
OpInfo FindOp(const std::string& name);

// Every op of aten, in a fixed order.
std::vector<OpInfo> AllAtenOps();

// `given`, followed by the defaults of the remaining arguments.
Stack WithDefaults(const OpInfo& op, Stack given);

at::Tensor Values(const std::vector<double>& values, c10::ScalarType dtype);
std::vector<double> ValuesOf(const at::Tensor& tensor);

}  // namespace nanhound

#endif  // NANHOUND_TESTS_TRACER_OPS_OP_TESTING_H_
