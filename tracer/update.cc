#include "tracer/update.h"

#include "absl/algorithm/container.h"
#include "tracer/tape/tensor_facts.h"

namespace nanhound {
namespace {

// Its square still fits float32 and bfloat16, with room for a running sum.
constexpr double kLargestSafeGradient = 1e15;

}  // namespace

int64_t BytesOfParameters(const Update& update) {
  int64_t bytes = 0;
  for (const at::Tensor& parameter : update.parameters) {
    if (IsPlain(parameter)) bytes += static_cast<int64_t>(parameter.nbytes());
  }
  return bytes;
}

bool CouldMakeFault(const Update& update, double largest_gradient) {
  return update.first || update.odd ||
         largest_gradient > kLargestSafeGradient ||
         absl::c_any_of(update.parameters, [](const at::Tensor& parameter) {
           return parameter.scalar_type() == at::kHalf;
         });
}

}  // namespace nanhound
