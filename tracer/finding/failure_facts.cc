#include "tracer/finding/failure_facts.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "proto/base/text.h"
#include "tracer/base/device.h"
#include "tracer/ops/argument_codec.h"
#include "tracer/record/assert_guards.h"
#include "tracer/site/site_table.h"

namespace nanhound {
namespace {

constexpr size_t kLongestMessage = 4000;

std::string ArgumentName(const Op& op, const Operand& input) {
  const std::string& name =
      op.kind()->info.schema().arguments()[input.slot].name();
  return input.position < 0 ? name
                            : absl::StrCat(name, "[", input.position, "]");
}

bool HasAutocastRule(const OpInfo& info, c10::Device device) {
  const auto op =
      c10::Dispatcher::singleton().findSchema(info.schema().operator_name());
  return op && op->hasKernelForDispatchKey(
                   device.is_cpu() ? c10::DispatchKey::AutocastCPU
                                   : c10::DispatchKey::AutocastCUDA);
}

// The op's float inputs if their dtypes differ; else none.
std::vector<const Operand*> MixedFloats(const Op& op) {
  std::vector<const Operand*> floats;
  for (const Operand& input : op.inputs) {
    if (c10::isFloatingType(input.dtype)) floats.push_back(&input);
  }
  if (std::all_of(floats.begin(), floats.end(), [&](const Operand* input) {
        return input->dtype == floats[0]->dtype;
      })) {
    floats.clear();
  }
  return floats;
}

void AddDtypes(const Op& op, pb::Failure* failure) {
  const std::vector<const Operand*> floats = MixedFloats(op);
  if (floats.empty()) return;
  for (const Operand* input : floats) {
    *failure->add_dtypes() = DtypeSourceOf(*input, ArgumentName(op, *input));
  }
  const c10::Device device = floats[0]->device;
  failure->set_device_type(c10::DeviceTypeName(device.type(), true));
  failure->set_autocast_rule(HasAutocastRule(op.kind()->info, device));
  failure->set_autocast_enabled(
      op.autocast_enabled || (failure->autocast_rule() && op.context.autocast));
}

const Operand* GuardedInput(const Op& op, const IndexGuard& guard) {
  for (const Operand& input : op.inputs) {
    if (input.slot == guard.argument && input.address == guard.address) {
      return &input;
    }
  }
  return nullptr;
}

}  // namespace

pb::Failure::DtypeSource DtypeSourceOf(const Operand& operand,
                                       const std::string& name) {
  pb::Failure::DtypeSource source;
  source.set_argument(name);
  source.set_dtype(DtypeName(operand.dtype));
  if (operand.value && operand.value->place.op != nullptr) {
    *source.mutable_site() = FullSite({.own = operand.value->place});
    source.set_autocast(operand.value->dtype_by_autocast);
  }
  return source;
}

pb::Failure FactsOf(const Op& op) {
  pb::Failure failure;
  failure.set_message(ValidUtf8(op.error.substr(0, kLongestMessage)));
  const IndexGuard* guard = BadGuardOf(op);
  if (guard == nullptr) {
    AddDtypes(op, &failure);
    return failure;
  }
  pb::Failure::BadIndex* bad = failure.mutable_bad_index();
  if (const Operand* input = GuardedInput(op, *guard)) {
    bad->set_argument(ArgumentName(op, *input));
  }
  bad->set_value(guard->check->answer()->value);
  bad->set_position(guard->check->answer()->position);
  bad->set_low(guard->low);
  bad->set_high(guard->high);
  return failure;
}

std::pair<const Operand*, std::vector<int64_t>> FaultyElementOf(const Op& op) {
  const Operand* faulty = nullptr;
  int64_t position = 0;
  if (const IndexGuard* guard = BadGuardOf(op)) {
    faulty = GuardedInput(op, *guard);
    position = guard->check->answer()->position;
  } else {
    for (const Operand* input : MixedFloats(op)) {
      if (input->bytes() > (faulty ? faulty->bytes() : 0)) faulty = input;
    }
  }
  if (faulty == nullptr) return {};
  std::vector<int64_t> index(faulty->sizes().size());
  for (size_t dim = index.size(); dim-- > 0;) {
    index[dim] = position % faulty->sizes()[dim];
    position /= faulty->sizes()[dim];
  }
  return {faulty, std::move(index)};
}

absl::flat_hash_map<const Operand*, at::Tensor> RescuedIndices(const Op& op) {
  const IndexGuard* guard = BadGuardOf(op);
  const Operand* input = guard ? GuardedInput(op, *guard) : nullptr;
  if (input == nullptr || !IsLost(input->device)) return {};
  const BadIndex& bad = *guard->check->answer();
  at::Tensor indices = at::zeros(input->sizes(), at::kLong);
  int64_t* elements = indices.mutable_data_ptr<int64_t>();
  std::copy(bad.indices.begin(), bad.indices.end(), elements);
  elements[bad.position] = bad.value;
  for (int64_t dim = 0; dim < indices.dim(); ++dim) {
    if (input->strides()[dim] == 0) indices = indices.narrow(dim, 0, 1);
  }
  return {{input, indices.to(input->dtype)}};
}

}  // namespace nanhound
