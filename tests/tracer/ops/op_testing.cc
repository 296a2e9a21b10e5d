#include "tests/tracer/ops/op_testing.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/tensor.h>

#include <set>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"

namespace nanhound {

OpInfo FindOp(const std::string& name) {
  const std::pair<std::string, std::string> parts = absl::StrSplit(name, '.');
  return OpInfo(c10::Dispatcher::singleton().findSchemaOrThrow(
      parts.first.c_str(), parts.second.c_str()));
}

std::vector<OpInfo> AllAtenOps() {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  std::set<std::string> names;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (absl::StartsWith(name.name, "aten::") && dispatcher.findSchema(name)) {
      names.insert(c10::toString(name));
    }
  }
  std::vector<OpInfo> ops;
  ops.reserve(names.size());
  for (const std::string& name : names) ops.push_back(FindOp(name));
  return ops;
}

Stack WithDefaults(const OpInfo& op, Stack given) {
  const auto& arguments = op.schema().arguments();
  while (given.size() < arguments.size()) {
    given.push_back(
        arguments[given.size()].default_value().value_or(c10::IValue()));
  }
  return given;
}

at::Tensor Values(const std::vector<double>& values, c10::ScalarType dtype) {
  return at::tensor(values, at::kDouble).to(dtype);
}

std::vector<double> ValuesOf(const at::Tensor& tensor) {
  const at::Tensor packed = tensor.to(at::kDouble).contiguous();
  const double* first = packed.const_data_ptr<double>();
  return {first, first + packed.numel()};
}

}  // namespace nanhound
