#include "tracer/ops/op_info.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "proto/names.h"

namespace nanhound {
namespace {

bool HoldsTensors(const c10::TypePtr& type) {
  if (type->kind() == c10::TypeKind::TensorType) return true;
  const auto inner = type->containedTypes();
  return std::any_of(inner.begin(), inner.end(), HoldsTensors);
}

bool IsWrite(const c10::Argument& argument) {
  const c10::AliasInfo* alias = argument.alias_info();
  if (alias == nullptr) return false;
  const auto& inner = alias->containedTypes();
  return alias->isWrite() || (!inner.empty() && inner.front().isWrite());
}

bool IsComposite(const c10::OperatorHandle& op) {
  using Key = c10::DispatchKey;
  return op.hasKernelForDispatchKey(Key::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey(Key::CPU) &&
         !op.hasKernelForDispatchKey(Key::CUDA) &&
         !op.hasKernelForDispatchKey(Key::CompositeExplicitAutograd);
}

OpInfo::Type TypeOf(const c10::OperatorHandle& op, const OpRow& row) {
  using Type = OpInfo::Type;
  const c10::FunctionSchema& schema = op.schema();
  if (row.facts.Has(OpFact::kOnlyMetadata)) return Type::kView;
  if (row.facts.Has(OpFact::kCollective)) return Type::kCollective;
  if (row.facts.Has(OpFact::kCallsOtherOps) || IsComposite(op)) {
    return Type::kComposite;
  }
  if (row.facts.Has(OpFact::kAllocates)) return Type::kAllocation;
  if (op.hasTag(at::Tag::inplace_view)) return Type::kView;
  const auto& arguments = schema.arguments();
  const auto& returns = schema.returns();
  const bool computes =
      row.facts.Has(OpFact::kOnlyChecks) || !row.hidden_writes[0].empty() ||
      std::any_of(arguments.begin(), arguments.end(), IsWrite) ||
      std::any_of(returns.begin(), returns.end(), [](const auto& result) {
        return result.alias_info() == nullptr && HoldsTensors(result.type());
      });
  return computes ? Type::kCompute : Type::kView;
}

bool IsZero(const c10::IValue& value) {
  return value.isScalar() && value.toScalar().equal(0.0);
}

bool IsFalse(const c10::IValue& value) {
  return value.isBool() && !value.toBool();
}

}  // namespace

OpInfo::OpInfo(const c10::OperatorHandle& op)
    : schema_(op.schema()),
      stem_(StemOf(name())),
      row_(RowOf(stem_)),
      type_(TypeOf(op, row_)),
      is_aten_(absl::StartsWith(name(), "aten::")),
      is_seeded_(op.hasTag(at::Tag::nondeterministic_seeded)) {
  if (absl::StartsWith(name(), "aten::_foreach_") ||
      Has(OpFact::kParallelLists)) {
    // If one tensor holds a scalar for each position, no position can be run
    // alone. The op is then taken as a whole, like any other with lists.
    const auto scalars = Find("scalars");
    is_foreach_ =
        !scalars || !HoldsTensors(schema_.arguments()[*scalars].type());
    is_pointwise_ = is_foreach_ && !Has(OpFact::kMixesElements);
  } else {
    is_pointwise_ = op.hasTag(at::Tag::pointwise);
  }
  for (size_t i = 0; i < schema_.arguments().size(); ++i) {
    access_.push_back(UsualAccessTo(i));
    may_write_ |= access_.back().writes;
  }
  if (Has(OpFact::kReadsIndexedRows) ||
      (Has(OpFact::kWritesIndexedRows) && access_[0].writes)) {
    const bool after_dim = row_.indexing == Indexing::kAlongDim ||
                           row_.indexing == Indexing::kAlongDimWrapping;
    indexed_rows_ = {.index = after_dim ? 2U : 1U, .writes = access_[0].writes};
  }
  training_ = Find("training") ? Find("training") : Find("train");
  dropout_ = Find("dropout_p") ? Find("dropout_p") : Find("dropout");
  if (Has(OpFact::kSkipsSelfAtBetaZero)) beta_ = Find("beta");
  access_varies_ = beta_ || Has(OpFact::kWritesOnlyInTraining);
  // Other libraries' fused attention follows aten's in what it returns.
  has_scratch_ = Has(OpFact::kReturnsScratch) ||
                 (!is_aten_ && absl::StrContains(stem_, "_attention") &&
                  Find("dropout_p") && !absl::StrContains(stem_, "backward"));
}

Access OpInfo::UsualAccessTo(size_t argument) const {
  const c10::Argument& declared = schema_.arguments()[argument];
  Access access{
      .reads = !declared.is_out(),
      .writes = IsWrite(declared) ||
                (!declared.name().empty() &&
                 absl::c_linear_search(row_.hidden_writes, declared.name()))};
  // A collective's schema marks no write, but its arguments' names tell.
  if (type_ == Type::kCollective && HoldsTensors(declared.type())) {
    access.reads = !absl::StartsWith(declared.name(), "output");
    access.writes =
        !absl::StartsWith(declared.name(), "input") && !Has(OpFact::kOnlySends);
  }
  if (argument == 0 && (Has(OpFact::kTakesOnlyShape) ||
                        (Has(OpFact::kOverwrites) && access.writes))) {
    access.reads = false;
  }
  return access;
}

Access OpInfo::VaryingAccessTo(size_t argument, Arguments arguments) const {
  Access access = access_[argument];
  if (argument == 0 && beta_ && IsZero(arguments[*beta_])) access.reads = false;
  if (access.writes && access.reads && training_ &&
      Has(OpFact::kWritesOnlyInTraining) && IsFalse(arguments[*training_])) {
    access.writes = false;
  }
  return access;
}

bool OpInfo::Draws(Arguments arguments) const {
  return !(dropout_ && IsZero(arguments[*dropout_])) &&
         !(training_ && IsFalse(arguments[*training_]));
}

std::optional<size_t> OpInfo::Find(absl::string_view argument) const {
  const auto& arguments = schema_.arguments();
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].name() == argument) return i;
  }
  return std::nullopt;
}

void OpInfo::Call(Stack* stack) const {
  const c10::impl::ExcludeDispatchKeyGuard below(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView |
      c10::autocast_dispatch_keyset);
  c10::Dispatcher::singleton()
      .findSchemaOrThrow(name().c_str(), schema_.overload_name().c_str())
      .callBoxed(stack);
}

std::vector<at::Tensor> TensorsOf(Arguments values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values) {
    ForEachTensor(value, [&](const at::Tensor& tensor, int) {
      tensors.push_back(tensor);
    });
  }
  return tensors;
}

c10::IValue MapTensors(const c10::IValue& value,
                       absl::FunctionRef<at::Tensor(const at::Tensor&)> map) {
  if (value.isTensor()) {
    return IsRealTensor(value.toTensor()) ? map(value.toTensor()) : value;
  }
  if (!value.isList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) {
    mapped.push_back(MapTensors(item, map));
  }
  return mapped;
}

}  // namespace nanhound
