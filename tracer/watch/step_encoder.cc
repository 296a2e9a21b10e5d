#include "tracer/watch/step_encoder.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <exception>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "proto/base/status_macros.h"
#include "proto/base/text.h"
#include "tracer/ops/argument_codec.h"
#include "tracer/site/site_table.h"
#include "tracer/watch/peers.h"

namespace nanhound {
namespace {

using Subject = pb::Slice::Subject;

class StepEncoder {
 public:
  StepEncoder(const StepLog& log, StepStorages::Host& host,
              const KernelErrors& kernel_errors)
      : log_(log),
        host_(host),
        kernel_errors_(kernel_errors),
        storages_(log.storages().size()) {}

  absl::StatusOr<Draft> Encode(int64_t most_bytes) && {
    for (uint32_t entry = 0; entry < log_.size(); ++entry) {
      ForEachStored(log_, entry,
                    [&](const LoggedTensor& tensor) { Plan(tensor); });
    }
    if (const int64_t bytes = BytesOfInputs(); bytes > most_bytes) {
      return absl::ResourceExhaustedError(
          absl::StrCat("its inputs take ", (bytes >> 20) + 1,
                       " MiB, which is over --slice"));
    }
    for (uint32_t entry = 0; entry < log_.size(); ++entry) {
      const LogEntry& logged = log_[entry];
      if (logged.type == LogEntry::Type::kCheck) AddSubject(entry);
      // No op is logged that takes a sparse tensor, either.
      if (logged.type != LogEntry::Type::kOp || logged.gives_sparse) continue;
      if (logged.context.own.op->is_graph)
        return absl::FailedPreconditionError(kHasCompiledGraph);
      if (logged.context.own.op->is_triton)
        return absl::FailedPreconditionError("it launches a Triton kernel");
      const OpInfo& info = logged.context.own.op->info;
      if (info.type() != OpInfo::Type::kCollective) {
        NANHOUND_RETURN_IF_ERROR(AddOp(entry));
      } else if (!CanLeaveOut(logged)) {
        return absl::FailedPreconditionError(
            absl::StrCat("it needs ", info.name(), ", and so the other ranks"));
      } else if (slice().cuts().empty()) {
        slice().add_cuts(
            "The step is one rank's own: its collectives are left out.");
      }
    }
    for (const Storage& storage : storages_) {
      if (storage.weight && storage.last_writer)
        storage.weight->set_op(*storage.last_writer);
    }
    return std::move(draft_);
  }

 private:
  struct Storage {
    std::optional<Extent> used;
    c10::ScalarType dtype = at::kByte;  // Bytes, if its uses differ.
    std::optional<uint32_t> index;      // In the slice.
    std::optional<uint32_t> last_writer;
    Subject* weight = nullptr;
  };

  pb::Slice& slice() { return *draft_.finding.mutable_slice(); }

  Extent ExtentOf(const LoggedTensor& tensor) const {
    return Region::Of(log_.SizesOf(tensor), log_.StridesOf(tensor),
                      tensor.offset,
                      static_cast<int>(c10::elementSize(tensor.dtype)), 0)
        .extent;
  }

  void Plan(const LoggedTensor& tensor) {
    Storage& storage = storages_[tensor.storage];
    storage.dtype = !storage.used || storage.dtype == tensor.dtype
                        ? tensor.dtype
                        : at::kByte;
    storage.used =
        storage.used.value_or(ExtentOf(tensor)).Hull(ExtentOf(tensor));
  }

  // Whether an op that is left out of the slice made it.
  bool IsOfSparse(StorageId id) const {
    const LoggedStorage& logged = log_.storages()[id];
    return !storages_[id].index && !logged.input &&
           logged.last_writer != kNone && log_[logged.last_writer].gives_sparse;
  }

  int64_t BytesOfInputs() const {
    int64_t bytes = 0;
    for (StorageId id = 0; id < storages_.size(); ++id) {
      if (log_.storages()[id].input)
        bytes += storages_[id].used.value_or(Extent()).bytes();
    }
    return bytes;
  }

  uint32_t NewStorage(c10::Device device, int64_t bytes) {
    pb::Storage& storage = *slice().add_storages();
    storage.set_device(device.str());
    storage.set_bytes(bytes);
    return slice().storages_size() - 1;
  }

  pb::Tensor Describe(const LoggedTensor& tensor) {
    pb::Tensor out;
    const c10::IntArrayRef sizes = log_.SizesOf(tensor);
    const c10::IntArrayRef strides = log_.StridesOf(tensor);
    out.set_dtype(DtypeName(tensor.dtype));
    out.mutable_sizes()->Add(sizes.begin(), sizes.end());
    out.mutable_strides()->Add(strides.begin(), strides.end());
    out.set_offset(tensor.offset);
    out.set_conjugate(tensor.conjugate);
    out.set_negative(tensor.negative);
    if (tensor.storage == kNone) {
      out.set_storage(NewStorage(
          tensor.device,
          c10::multiply_integers(sizes) == 0 ? 0 : ExtentOf(tensor).end));
      return out;
    }
    Storage& storage = storages_[tensor.storage];
    if (!storage.index)
      storage.index =
          NewStorage(tensor.device, storage.used.value_or(Extent()).end);
    out.set_storage(*storage.index);
    return out;
  }

  // Of an input of the step, at its first use: all that any op uses of it.
  absl::Status Load(StorageId id, uint32_t index, pb::Op& op) {
    const LoggedStorage& logged = log_.storages()[id];
    Storage& storage = storages_[id];
    const c10::Storage before = log_.storages().Restore(id, /*writable=*/false);
    if (!before) {
      return logged.input->only_a_target
                 ? absl::OkStatus()
                 : absl::ResourceExhaustedError(
                       "there was no memory to keep all of its inputs");
    }
    const Extent used = storage.used.value_or(Extent());
    const auto element_bytes =
        static_cast<int64_t>(c10::elementSize(storage.dtype));
    const int64_t offset = used.begin / element_bytes;
    const int64_t count =
        std::min<int64_t>(used.end, before.nbytes()) / element_bytes - offset;
    draft_.blobs.push_back(ViewOf(before, storage.dtype, {count}, {1}, offset));
    pb::Tensor& load = *op.add_loads();
    load.set_dtype(DtypeName(storage.dtype));
    load.add_sizes(count);
    load.add_strides(1);
    load.set_offset(offset);
    load.set_storage(index);

    const c10::Storage programs(logged.owner.lock());
    const Role role = programs
                          ? host_.RoleOf(programs, {logged.begin + used.begin,
                                                    logged.begin + used.end})
                          : Role();
    if (role.type == pb::Damage::PARAMETER &&
        c10::isFloatingType(storage.dtype)) {
      storage.weight = slice().add_subjects();
      storage.weight->set_type(Subject::WEIGHT);
      storage.weight->set_name(SiteTable::Get().Name(role.name));
      *storage.weight->mutable_tensor() = load;
    }
    load.set_blob(draft_.blobs.size());
    return absl::OkStatus();
  }

  absl::Status AddOp(uint32_t entry) {
    const LogEntry& logged = log_[entry];
    const c10::FunctionSchema& schema = logged.context.own.op->info.schema();
    const auto number = static_cast<uint32_t>(slice().ops_size());
    pb::Op& op = *slice().add_ops();
    *op.mutable_site() = SiteTable::Get().SiteOf(logged.context);
    // Reading a line is slow, and the report shows only a site's first call.
    if (sites_.insert(SiteTable::Get().SiteKey(logged.context)).second)
      SiteTable::Get().AddText(op.mutable_site());
    op.set_overload(schema.overload_name());
    op.set_autocast(logged.context.autocast);
    op.set_promoted(logged.promoted);
    if (const c10::IValue state = log_.ExtraOf(entry); state.isTensor()) {
      op.set_generator_state(state.toTensor().const_data_ptr(),
                             state.toTensor().nbytes());
    }

    const auto add_output = [&](const LoggedTensor& tensor, uint32_t index,
                                bool in_place) {
      if (!tensor.written) return;
      pb::Output& output = *op.add_outputs();
      *output.mutable_tensor() = Describe(tensor);
      output.set_index(index);
      output.set_in_place(in_place);
      storages_[tensor.storage].last_writer = number;
    };
    uint32_t index = 0;
    for (const LoggedTensor& result : log_.ResultsOf(entry))
      add_output(result, index++, false);

    const LoggedTensors tensors = log_.ArgumentsOf(entry);
    absl::Status status;
    index = 0;
    const auto fill = [&](pb::Argument& argument) {
      if (!argument.has_tensor()) return;
      const LoggedTensor& tensor = tensors[index];
      if (tensor.storage != kNone && IsOfSparse(tensor.storage)) {
        status.Update(absl::FailedPreconditionError(
            "it computes with the values of a sparse tensor"));
      }
      const bool loads = tensor.storage != kNone &&
                         !storages_[tensor.storage].index &&
                         log_.storages()[tensor.storage].input;
      *argument.mutable_tensor() = Describe(tensor);
      if (loads)
        status.Update(Load(tensor.storage, argument.tensor().storage(), op));
      add_output(tensor, index++, true);
    };
    const Stack stack =
        log_.StackOf(entry, [&](const LoggedTensor&) { return placeholder_; });
    for (size_t i = 0; i < stack.size(); ++i) {
      pb::Argument& argument = *op.add_arguments() =
          EncodeArgument(schema.arguments()[i], stack[i]);
      fill(argument);
      if (!argument.has_list()) continue;
      for (pb::Argument& item : *argument.mutable_list()->mutable_items())
        fill(item);
    }
    return status;
  }

  void AddSubject(uint32_t entry) {
    const Role role = log_[entry].role;
    const LoggedTensor tensor = log_.ArgumentsOf(entry)[0];
    if (tensor.storage == kNone || !c10::isFloatingType(tensor.dtype)) return;
    const std::optional<uint32_t> writer =
        storages_[tensor.storage].last_writer;
    if (!writer) return;
    Subject& subject = *slice().add_subjects();
    subject.set_type(role.gradient                   ? Subject::GRADIENT
                     : role.type == pb::Damage::LOSS ? Subject::LOSS
                                                     : Subject::OUTPUT);
    *subject.mutable_tensor() = Describe(tensor);
    subject.set_op(*writer);
    if (const auto found = kernel_errors_.find(entry);
        found != kernel_errors_.end()) {
      subject.set_type(Subject::COMPILED_RESULT);
      subject.set_name(ValidUtf8(found->second.first));
      subject.set_kernel_error(found->second.second);
    }
  }

  const StepLog& log_;
  StepStorages::Host& host_;
  const KernelErrors& kernel_errors_;
  const at::Tensor placeholder_ = at::empty({0});
  std::vector<Storage> storages_;
  absl::flat_hash_set<uint64_t> sites_;
  Draft draft_;
};

}  // namespace

Draft EncodeStep(const StepLog& log, StepStorages::Host& host,
                 int64_t most_bytes, const KernelErrors& kernel_errors) {
  try {
    absl::StatusOr<Draft> draft =
        StepEncoder(log, host, kernel_errors).Encode(most_bytes);
    return draft.ok() ? *std::move(draft)
                      : UnsavedStep(draft.status().message());
  } catch (const std::exception& error) {
    return UnsavedStep(error.what());
  }
}

Draft UnsavedStep(absl::string_view why) {
  Draft draft;
  draft.finding.mutable_slice()->add_cuts(ValidUtf8(absl::StrCat(
      "The step could not be saved: ", why.substr(0, why.find('\n')), ".")));
  return draft;
}

}  // namespace nanhound
