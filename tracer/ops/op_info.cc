#include "tracer/ops/op_info.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "proto/base/text.h"
#include "tracer/ops/word_set.h"

namespace nanhound {
namespace {

constexpr char kAllocations[] =
    "empty empty_like empty_strided empty_permuted new_empty "
    "new_empty_strided lift_fresh";
constexpr char kUnmarkedViews[] =
    "_unsafe_view unsafe_split unsafe_split_with_sizes record_stream set "
    "resize resize_as _resize_output _efficientzerotensor "
    "resize_storage_bytes inductor::resize_storage_bytes";
// In place, they never read `self`.
constexpr char kOverwrites[] =
    "copy fill zero uniform normal bernoulli random exponential cauchy "
    "geometric log_normal";
// They update `running_mean` and `running_var`, though their schemas deny it.
constexpr char kHiddenWriters[] =
    "native_batch_norm cudnn_batch_norm miopen_batch_norm "
    "batch_norm_update_stats batch_norm_gather_stats "
    "batch_norm_gather_stats_with_counts";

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

OpInfo::Type TypeOf(const c10::OperatorHandle& op, absl::string_view stem) {
  using Type = OpInfo::Type;
  const c10::FunctionSchema& schema = op.schema();
  if (absl::StartsWith(stem, "c10d::")) return Type::kCollective;
  // The functional collectives call the c10d:: ones.
  if (IsComposite(op) || absl::StartsWith(stem, "_c10d_functional")) {
    return Type::kComposite;
  }
  if (IsOneOf(stem, kAllocations)) return Type::kAllocation;
  if (IsOneOf(stem, kUnmarkedViews) || op.hasTag(at::Tag::inplace_view)) {
    return Type::kView;
  }
  const auto& arguments = schema.arguments();
  const auto& returns = schema.returns();
  const bool computes =
      IsOneOf(stem, "_assert_async _linalg_check_errors") ||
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

std::string StemOf(absl::string_view op) {
  absl::string_view stem = OpFamily(op);
  if (absl::ConsumePrefix(&stem, "aten::")) {
    absl::ConsumePrefix(&stem, "_foreach_");
  }
  return std::string{stem};
}

OpInfo::OpInfo(const c10::OperatorHandle& op)
    : schema_(op.schema()),
      stem_(StemOf(name())),
      type_(TypeOf(op, stem_)),
      is_aten_(absl::StartsWith(name(), "aten::")),
      is_pointwise_(op.hasTag(at::Tag::pointwise)),
      is_foreach_(absl::StartsWith(name(), "aten::_foreach_") ||
                  IsOneOf(stem_,
                          "_fused_adam _fused_adamw _fused_sgd _fused_adagrad "
                          "_amp_foreach_non_finite_check_and_unscale")),
      is_seeded_(op.hasTag(at::Tag::nondeterministic_seeded)) {
  if (is_foreach_) {
    is_pointwise_ = !IsOneOf(stem_, "norm max powsum");
    // One tensor holds a scalar for each position, so they cannot be parted.
    const auto scalars = Find("scalars");
    if (scalars && HoldsTensors(schema_.arguments()[*scalars].type())) {
      is_foreach_ = false;
    }
  }
  const bool in_place = absl::EndsWith(name(), "_");
  const bool shape_only = is_aten_ && (absl::EndsWith(stem_, "_like") ||
                                       absl::StartsWith(stem_, "new_"));
  const bool hides_writes = IsOneOf(stem_, kHiddenWriters);
  for (const c10::Argument& argument : schema_.arguments()) {
    Access access{.reads = !argument.is_out(), .writes = IsWrite(argument)};
    if (access_.empty() &&
        (shape_only || (in_place && IsOneOf(stem_, kOverwrites)))) {
      access.reads = false;
    }
    if (hides_writes && absl::StartsWith(argument.name(), "running_")) {
      access.writes = true;
    }
    may_write_ |= access.writes;
    access_.push_back(access);
  }
  if (absl::StrContains(stem_, "batch_norm") || is_seeded_) {
    training_ = Find("training") ? Find("training") : Find("train");
  }
  if (IsOneOf(stem_, "addmm addbmm baddbmm addmv addr _addmm_activation")) {
    beta_ = Find("beta");
  }
  dropout_ = Find("dropout_p") ? Find("dropout_p") : Find("dropout");
  has_scratch_ = IsOneOf(stem_,
                         "_ctc_loss _embedding_bag _embedding_bag_forward_only "
                         "nll_loss2d_forward") ||
                 (absl::StrContains(stem_, "_attention") && Find("dropout_p") &&
                  !absl::StrContains(stem_, "backward"));
}

Access OpInfo::AccessTo(size_t argument, Arguments arguments) const {
  Access access = access_[argument];
  if (argument == 0 && beta_ && IsZero(arguments[*beta_])) access.reads = false;
  if (access.writes && training_ && IsFalse(arguments[*training_]) &&
      absl::StartsWith(schema_.arguments()[argument].name(), "running_")) {
    access.writes = false;
  }
  return access;
}

bool OpInfo::IsRandom(Arguments arguments) const {
  return is_seeded_ && !(dropout_ && IsZero(arguments[*dropout_])) &&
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
