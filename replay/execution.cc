#include "replay/execution.h"

#include <ATen/ops/zeros.h>

#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "proto/base/status_macros.h"
#include "proto/base/text.h"
#include "proto/dtype.h"
#include "proto/slice.h"
#include "replay/op_call.h"
#include "tracer/ops/argument_codec.h"

namespace nanhound::replay {
namespace {

constexpr int kOpsWorthShelving = 16;
// In the memory that an op takes in fp32: shadows, widened arguments, and the
// results of the plain op beside its own.
constexpr int64_t kCopiesOfLowTensor = 7;
constexpr int64_t kCopiesOfTensor = 2;

c10::IntArrayRef AsArray(
    const google::protobuf::RepeatedField<int64_t>& field) {
  return {field.data(), static_cast<size_t>(field.size())};
}

std::string FirstLine(absl::string_view text) {
  return Printable(text.substr(0, text.find('\n')));
}

// copy_() refuses an expanded target. This cuts `tensor` to one element along
// each dimension in which `target` has stride 0.
at::Tensor WithoutRepeats(at::Tensor tensor, const at::Tensor& target) {
  for (int64_t dim = 0; dim < target.dim(); ++dim) {
    if (target.stride(dim) == 0 && target.size(dim) > 1) {
      tensor = tensor.narrow(dim, 0, 1);
    }
  }
  return tensor;
}

}  // namespace

Execution::Execution(LoadedSlice& loaded, PrecisionPlan plan)
    : loaded_(loaded),
      plan_(std::move(plan)),
      storages_(loaded.slice().storages_size()),
      shelved_(storages_.size()) {
  if (plan_.what_if.empty()) return;
  what_if_ = *ParseDtype(FindWhatIf(plan_.what_if)->dtype);
  for (const Dtype& dtype : kDtypes) {
    if (IsLowDtype(dtype.name)) replaced_.push_back(*ParseDtype(dtype.name));
  }
  if (what_if_ == at::kDouble || !TouchesLowPrecision(loaded.slice())) {
    replaced_.push_back(at::kFloat);
  }
}

c10::ScalarType Execution::RunDtype(c10::ScalarType recorded) const {
  return absl::c_linear_search(replaced_, recorded) ? what_if_ : recorded;
}

at::Tensor Execution::View(const pb::Tensor& tensor) {
  const Extent& extent = loaded_.extent(tensor.storage());
  const c10::ScalarType recorded = *ParseDtype(tensor.dtype());
  const auto recorded_bytes = static_cast<int64_t>(c10::elementSize(recorded));
  // Bytes that are viewed as several dtypes have to keep their layout.
  const c10::ScalarType dtype =
      extent.dtype.empty() ? recorded : RunDtype(recorded);
  if (shelved_[tensor.storage()]) Unshelve(tensor.storage());
  c10::Storage& storage = storages_[tensor.storage()];
  if (!storage) {
    storage = at::zeros({(extent.end - extent.begin) / recorded_bytes *
                         static_cast<int64_t>(c10::elementSize(dtype))},
                        at::device(loaded_.DeviceOf(tensor)).dtype(at::kByte))
                  .storage();
  }
  const int64_t offset = absl::c_linear_search(tensor.sizes(), 0)
                             ? 0
                             : tensor.offset() - extent.begin / recorded_bytes;
  at::Tensor view = ViewOf(storage, dtype, AsArray(tensor.sizes()),
                           AsArray(tensor.strides()), offset);
  view._set_conj(tensor.conjugate());
  view._set_neg(tensor.negative());
  return view;
}

absl::Status Execution::Load(const pb::Tensor& tensor) {
  const at::Tensor target = StoredElements(View(tensor));
  if (tensor.blob() == 0) {
    target.zero_();
    return absl::OkStatus();
  }
  NANHOUND_ASSIGN_OR_RETURN(const at::Tensor saved, loaded_.Saved(tensor));
  target.copy_(saved);
  return absl::OkStatus();
}

void Execution::Shelve(uint32_t storage) {
  const std::optional<int> use = loaded_.NextUse(storage, index_);
  if (!use || *use - index_ < kOpsWorthShelving || !storages_[storage]) return;
  const auto count = static_cast<int64_t>(storages_[storage].nbytes());
  at::Tensor whole = ViewOf(storages_[storage], at::kByte, {count}, {1}, 0);
  // Bytes that are viewed as several dtypes could have a shadow in any of them.
  const auto dtype = ParseDtype(loaded_.extent(storage).dtype);
  if (!dtype.ok()) return;
  if (IsLowPrecision(RunDtype(*dtype)) &&
      promoter_.HasShadow(whole.view(RunDtype(*dtype)))) {
    whole = promoter_.Widen(whole.view(RunDtype(*dtype)));
  }
  shelved_[storage] = loaded_.shelf().Put(std::move(whole), *use);
  storages_[storage] = {};
}

void Execution::Unshelve(uint32_t storage) {
  at::Tensor whole = std::exchange(shelved_[storage], nullptr)->Get();
  if (whole.scalar_type() == at::kFloat) {
    const at::Tensor wide = std::exchange(
        whole,
        whole.new_empty(whole.sizes(),
                        RunDtype(*ParseDtype(loaded_.extent(storage).dtype))));
    promoter_.Store(wide, whole);
  }
  storages_[storage] = whole.storage();
}

int64_t Execution::BytesToRun() const {
  int64_t bytes = 0;
  absl::flat_hash_set<uint32_t> seen;
  for (const pb::Tensor* tensor : AllTensors(op())) {
    if (!seen.insert(tensor->storage()).second) continue;
    const Extent& extent = loaded_.extent(tensor->storage());
    bytes +=
        (extent.end - extent.begin) *
        (IsLowDtype(tensor->dtype()) ? kCopiesOfLowTensor : kCopiesOfTensor);
  }
  return bytes;
}

absl::Status Execution::Prepare() {
  Shelf& shelf = loaded_.shelf();
  if (index_ >= 0) {
    for (const pb::Tensor* tensor : AllTensors(op())) {
      if (loaded_.extent(tensor->storage()).last_op == index_) {
        storages_[tensor->storage()] = {};
      } else if (shelf.has_limit()) {
        Shelve(tensor->storage());
      }
    }
  }
  ++index_;
  if (shelf.has_limit()) shelf.MakeRoom(index_, BytesToRun());
  for (const pb::Tensor& load : op().loads()) {
    NANHOUND_RETURN_IF_ERROR(Load(load));
  }
  if (const absl::Status status = Decode(); !status.ok()) {
    return AboutOp(loaded_.slice(), index_, status);
  }
  promotes_ = op().promoted() ||
              (std::cmp_less(index_, plan_.promoted.size()) &&
               plan_.promoted[index_]) ||
              promoter_.UpdatesShadow(info(), stack_);
  lacks_fp32_kernel_ = false;
  return absl::OkStatus();
}

absl::Status Execution::Decode() {
  const auto tensor = [&](const pb::Tensor& recorded) {
    return absl::StatusOr<at::Tensor>(View(recorded));
  };
  const auto device = [&](c10::Device recorded) {
    return loaded_.DeviceFor(recorded.is_cpu());
  };
  NANHOUND_ASSIGN_OR_RETURN(
      stack_, DecodeArguments(info().schema(), op(), {tensor, device}));
  // Pinning needs a GPU, and a copy that does not block would race with its
  // reader, since the program's own waits are not in the slice.
  for (const char* name : {"pin_memory", "non_blocking"}) {
    if (const auto index = info().Find(name)) stack_[*index] = false;
  }
  if (!replaced_.empty()) {
    MapDtypeArguments(
        info(), [&](c10::ScalarType dtype) { return RunDtype(dtype); },
        &stack_);
  }
  return absl::OkStatus();
}

std::vector<at::Tensor> Execution::Inputs() {
  std::vector<at::Tensor> inputs;
  for (const TensorArgument& argument : TensorArguments(op())) {
    const auto index = info().Find(op().arguments(argument.argument).name());
    at::Tensor input;
    if (index && info().AccessTo(*index, stack_).reads) {
      input = View(*argument.tensor);
      if (promotes_) input = promoter_.Widen(input);
    }
    inputs.push_back(std::move(input));
  }
  return inputs;
}

c10::IValue* Execution::Argument(int index) {
  const auto position = info().Find(op().arguments(index).name());
  return position ? &stack_[*position] : nullptr;
}

// A random op is normally not run: its saved outputs are loaded. But those of
// an op on the chain hold the recorded NaN, which no cure upstream could
// remove.
bool Execution::UsesSavedOutputs() const {
  return !op().on_chain() && op().error().empty() &&
         absl::c_all_of(op().outputs(), [](const pb::Output& output) {
           return output.tensor().blob() != 0 ||
                  absl::c_linear_search(output.tensor().sizes(), 0);
         });
}

absl::StatusOr<at::Tensor> Execution::SavedDropoutMask() {
  if (!info().Has(OpFact::kReturnsDropoutMask) || !op().overload().empty() ||
      op().outputs_size() != 2 || op().outputs(1).tensor().blob() == 0) {
    return at::Tensor();
  }
  return loaded_.Saved(op().outputs(1).tensor());
}

void Execution::SeedGenerator() {
  const std::vector<const pb::Tensor*> tensors = AllTensors(op());
  if (tensors.empty()) return;
  // The op runs where its first output is. Later ones, such as fused
  // attention's seed, may be on the CPU.
  const c10::Device device = loaded_.DeviceOf(
      op().outputs().empty() ? *tensors.front() : op().outputs(0).tensor());
  ResetGenerator(at::kCPU, "");
  ResetGenerator(device,
                 loaded_.device_differs() ? "" : op().generator_state());
}

absl::Status Execution::Run() {
  const bool allocates = info().type() == OpInfo::Type::kAllocation;
  const bool random = info().IsRandom(stack_);
  at::Tensor mask;
  if (random) {
    NANHOUND_ASSIGN_OR_RETURN(mask, SavedDropoutMask());
  }
  if ((allocates && op().error().empty()) ||
      (random && !mask.defined() && UsesSavedOutputs())) {
    for (const pb::Output& output : op().outputs()) {
      if (output.tensor().blob() == 0) continue;
      NANHOUND_RETURN_IF_ERROR(Load(output.tensor()));
    }
    return absl::OkStatus();
  }
  try {
    if (random && !mask.defined()) SeedGenerator();
    Call(mask);
  } catch (const c10::OutOfMemoryError&) {
    throw;  // A lack of memory here is no fault of the recorded op.
  } catch (const BadIndexError& error) {
    failure_ = {index_, FirstLine(error.what()), /*bad_index=*/true};
  } catch (const c10::Error& error) {
    failure_ = {index_, FirstLine(error.what_without_backtrace())};
  } catch (const std::exception& error) {
    failure_ = {index_, FirstLine(error.what())};
  }
  return absl::OkStatus();
}

void Execution::Call(const at::Tensor& dropout_mask) {
  const bool failed = !op().error().empty();
  const bool reads_workspace = info().Has(OpFact::kReadsWorkspace);
  TORCH_CHECK(!reads_workspace || replaced_.empty(),
              "it reads a workspace that was laid out for the recorded dtype");
  const CallOptions options = {
      .on_host = failed && loaded_.asserted(),
      .retry_in_fp32 = !failed && !reads_workspace &&
                       (loaded_.device_differs() || !replaced_.empty())};
  const auto call = [&](Stack* stack) {
    if (dropout_mask.defined()) {
      *stack = {DropoutWithMask(*stack, dropout_mask), dropout_mask};
    } else {
      CallOp(info(), options, stack);
    }
  };
  const std::vector<at::Tensor> arguments = TensorsOf(stack_);
  bool promoted = false;
  if (promotes_) {
    const bool random = info().IsRandom(stack_);
    promoted = promoter_.Run(info(), &stack_, call);
    lacks_fp32_kernel_ = !promoted && !random && TouchesLowPrecision(op());
  } else {
    call(&stack_);
  }
  const std::vector<at::Tensor> results = TensorsOf(stack_);
  for (const pb::Output& output : op().outputs()) {
    const auto& written = output.in_place() ? arguments : results;
    // Which auxiliary results exist depends on the device.
    if (output.index() >= written.size() && output.index() > 0) continue;
    TORCH_CHECK(output.index() < written.size(), "it gave no tensor");
    Bind(written[output.index()], output, promoted);
  }
  stack_.clear();
}

// Most results are all of a new storage, and need not be copied into one.
bool Execution::Adopt(const at::Tensor& result, const pb::Tensor& tensor) {
  const Extent& extent = loaded_.extent(tensor.storage());
  if (result.layout() != at::kStrided) return false;
  const auto bytes = static_cast<int64_t>(result.nbytes());
  if (storages_[tensor.storage()] || shelved_[tensor.storage()] ||
      !replaced_.empty() || result.is_conj() || result.is_neg() ||
      tensor.conjugate() || tensor.negative() ||
      result.storage().use_count() != 1 ||
      result.device() != loaded_.DeviceOf(tensor) ||
      DtypeName(result.scalar_type()) != tensor.dtype() ||
      result.sizes() != AsArray(tensor.sizes()) ||
      result.strides() != AsArray(tensor.strides()) ||
      !result.is_non_overlapping_and_dense() ||
      bytes != extent.end - extent.begin ||
      std::cmp_not_equal(bytes, result.storage().nbytes())) {
    return false;
  }
  storages_[tensor.storage()] = result.storage();
  return true;
}

void Execution::Bind(const at::Tensor& result, const pb::Output& output,
                     bool promoted) {
  if (!output.in_place() && Adopt(result, output.tensor())) return;
  const at::Tensor view = View(output.tensor());
  // The op wrote it where it belongs, unless it had to resize it first.
  if (output.in_place() && result.is_alias_of(view) &&
      result.sizes() == view.sizes() && result.strides() == view.strides()) {
    return;
  }
  if (result.numel() != view.numel()) {
    TORCH_CHECK(output.index() > 0 || !view.is_floating_point(),
                "its result has the shape ", result.sizes(), ", not ",
                view.sizes());
    return;
  }
  const bool shadowed = promoted && IsLowPrecision(view.scalar_type());
  at::Tensor value = shadowed ? promoter_.Widen(result) : result;
  if (value.is_alias_of(view)) value = value.clone();
  value = WithoutRepeats(value.reshape(view.sizes()), view);
  const at::Tensor target = WithoutRepeats(view, view);
  if (shadowed) {
    promoter_.Store(value, target);
  } else {
    target.copy_(value);
  }
}

absl::StatusOr<Stack> Execution::LastArguments() {
  NANHOUND_RETURN_IF_ERROR(Decode());
  return std::exchange(stack_, {});
}

at::Tensor Execution::Visible(int output) {
  return View(op().outputs(output).tensor());
}

at::Tensor Execution::Read(const pb::Tensor& tensor) {
  return promoter_.Widen(View(tensor));
}

void Execution::Write(const pb::Tensor& tensor, const at::Tensor& wide) {
  const at::Tensor view = View(tensor);
  if (IsLowPrecision(view.scalar_type())) return promoter_.Store(wide, view);
  view.copy_(wide);
}

at::Tensor Execution::Widened(int output) {
  return promoter_.Widen(Visible(output));
}

}  // namespace nanhound::replay
