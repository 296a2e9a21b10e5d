#include "tracer/finding/slice_encoder.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <exception>
#include <limits>
#include <string>
#include <tuple>

#include "absl/container/flat_hash_set.h"
#include "proto/base/text.h"
#include "tracer/ops/argument_codec.h"
#include "tracer/site/site_table.h"
#include "tracer/tape/scan_item.h"
#include "tracer/tape/storage_version.h"

namespace nanhound {
namespace {

// Kernels choose their code by alignment, so a replay must have the same.
constexpr int64_t kAlignment = 256;

using Member = SliceChoice::Member;

bool IsKept(const Member& member, const Operand& operand) {
  return member.positions.empty() || operand.position < 0 ||
         std::binary_search(member.positions.begin(), member.positions.end(),
                            operand.position);
}

Extent ExtentOf(const Operand& operand) {
  return Region::Of({operand.sizes().data(), operand.sizes().size()},
                    {operand.strides().data(), operand.strides().size()},
                    operand.offset, c10::elementSize(operand.dtype), 0)
      .extent;
}

class Encoder {
 public:
  Encoder(const SliceChoice& choice, const Op& origin,
          const EncodeOptions& options, std::vector<at::Tensor>* blobs)
      : choice_(choice), origin_(origin), options_(options), blobs_(blobs) {}

  pb::Slice Encode() && {
    PlanStorages();
    for (const auto& [sequence, member] : choice_.members) EncodeOp(member);
    slice_.set_ancestors_cut(choice_.ancestors_cut);
    slice_.set_chain_cut(choice_.chain_cut);
    for (const std::string& cut : choice_.cuts) slice_.add_cuts(cut);
    if (slice_.inputs_lost() && options_.save_tensors) {
      slice_.add_cuts("Some inputs were lost, and zeros stand in for them.");
    }
    return std::move(slice_);
  }

 private:
  struct Storage {
    Extent extent{std::numeric_limits<int64_t>::max(), 0};
    uint32_t index = 0;
    int first_writer = -1;
  };

  // Each storage is cut down to the part that the slice uses.
  void PlanStorages() {
    const auto use = [&](const Operand& operand) {
      if (operand.storage == 0) return;
      const auto [entry, added] = storages_.try_emplace(operand.storage);
      Storage& storage = entry->second;
      if (added) {
        storage.index = slice_.storages_size();
        slice_.add_storages()->set_device(operand.device.str());
      }
      const Extent extent = ExtentOf(operand);
      storage.extent = {std::min(storage.extent.begin,
                                 extent.begin / kAlignment * kAlignment),
                        std::max(storage.extent.end, extent.end)};
      slice_.mutable_storages(storage.index)->set_bytes(storage.extent.bytes());
    };
    for (const auto& [sequence, member] : choice_.members) {
      for (const auto* operands : {&member.op->inputs, &member.op->outputs}) {
        for (const Operand& operand : *operands) {
          if (IsKept(member, operand)) use(operand);
        }
      }
    }
  }

  void EncodeOp(const Member& member) {
    const Op& op = *member.op;
    const int index = slice_.ops_size();
    const bool is_origin = &op == &origin_;
    if (is_origin) slice_.set_origin(index);
    pb::Op& out = *slice_.add_ops();
    *out.mutable_site() = SiteTable::Get().SiteOf(op.context);
    out.set_overload(op.kind()->info.schema().overload_name());
    out.set_step(op.context.step);
    out.set_autocast(op.context.autocast);
    out.set_error(ValidUtf8(op.error));
    out.set_promoted(op.promoted);
    out.set_on_chain(member.on_chain);
    if (op.generator_state.defined()) {
      out.set_generator_state(op.generator_state.const_data_ptr(),
                              op.generator_state.nbytes());
    }

    const std::vector<const Operand*> inputs =
        EncodeArguments(member, is_origin, &out);
    for (const Operand* input : inputs) Load(*input, index);
    uint32_t kept_results = 0;
    for (size_t i = 0; i < op.outputs.size(); ++i) {
      const Operand& output = op.outputs[i];
      if (!IsKept(member, output)) continue;
      if (choice_.sink && choice_.sink->op.get() == &op &&
          choice_.sink->output == i) {
        pb::Slice::Sink* sink = slice_.add_sinks();
        sink->set_op(index);
        sink->set_output(out.outputs_size());
      }
      pb::Output* encoded = out.add_outputs();
      *encoded->mutable_tensor() = EncodeTensor(output, is_origin || op.random);
      encoded->set_in_place(output.in_place);
      if (output.in_place) {
        encoded->set_index(std::find_if(inputs.begin(), inputs.end(),
                                        [&](const Operand* input) {
                                          return input->slot == output.slot &&
                                                 input->position ==
                                                     output.position;
                                        }) -
                           inputs.begin());
      } else {
        encoded->set_index(member.positions.empty() ? output.index
                                                    : kept_results++);
      }
      int& first_writer = storages_[output.storage].first_writer;
      if (first_writer < 0) first_writer = index;
    }
  }

  // Returns the tensors among them.
  std::vector<const Operand*> EncodeArguments(const Member& member, bool save,
                                              pb::Op* out) {
    std::vector<const Operand*> inputs;
    at::Tensor placeholder = at::empty({0});
    const Stack stack = RebuildArguments(*member.op, member.positions,
                                         [&](const Operand& input) {
                                           inputs.push_back(&input);
                                           return placeholder;
                                         });
    auto next = inputs.begin();
    const auto fill = [&](pb::Argument* argument) {
      if (!argument->has_tensor()) return;
      const Operand& input = **next++;
      *argument->mutable_tensor() = EncodeTensor(input, save);
      if (input.opaque) {
        argument->set_unsupported("sparse, nested, meta or subclass tensor");
      }
    };
    const auto& schema = member.op->kind()->info.schema().arguments();
    for (size_t i = 0; i < stack.size(); ++i) {
      pb::Argument* argument = out->add_arguments();
      *argument = EncodeArgument(schema[i], stack[i]);
      fill(argument);
      if (!argument->has_list()) continue;
      for (pb::Argument& item : *argument->mutable_list()->mutable_items()) {
        fill(&item);
      }
    }
    return inputs;
  }

  void Load(const Operand& input, int index) {
    if (!input.value || !loaded_.insert(input.value.get()).second) return;
    const Value& value = *input.value;
    bool all = value.entry == ValueSource::kComputed || value.covered_by_writes;
    bool some = false;
    ForEachWrite(value, [&](const Value& write) {
      const bool computed = choice_.Computes(write);
      all &= computed;
      some |= computed;
    });
    if (all) return;
    // The ops that compute its other parts must write over the load.
    const int first_writer = storages_[input.storage].first_writer;
    const bool early = some && first_writer >= 0;
    auto& loads =
        *slice_.mutable_ops(early ? first_writer : index)->mutable_loads();
    loads.Add(EncodeTensor(input, /*save=*/true));
    if (loads.rbegin()->blob() == 0) slice_.set_inputs_lost(true);
    if (early) {
      std::rotate(loads.pointer_begin(), loads.pointer_end() - 1,
                  loads.pointer_end());
    }
  }

  pb::Tensor EncodeTensor(const Operand& operand, bool save) {
    pb::Tensor out;
    out.set_dtype(DtypeName(operand.dtype));
    out.mutable_sizes()->Add(operand.sizes().begin(), operand.sizes().end());
    out.mutable_strides()->Add(operand.strides().begin(),
                               operand.strides().end());
    out.set_conjugate(operand.conjugate);
    out.set_negative(operand.negative);
    if (operand.storage == 0) {  // It has no elements.
      out.set_storage(slice_.storages_size());
      slice_.add_storages()->set_device(operand.device.str());
      return out;
    }
    const Storage& storage = storages_[operand.storage];
    out.set_storage(storage.index);
    out.set_offset(operand.offset -
                   storage.extent.begin / c10::elementSize(operand.dtype));
    if (!operand.value) return out;
    if (operand.value->measured) {
      *out.mutable_census() = ToProto(operand.value->census);
    }
    if (save && options_.save_tensors) out.set_blob(Save(operand));
    return out;
  }

  uint64_t Save(const Operand& operand) {
    const auto [entry, added] = blob_ids_.try_emplace(
        {operand.value.get(), {operand.shape.begin(), operand.shape.end()}}, 0);
    if (!added) return entry->second;
    const auto rescued = options_.rescued.find(&operand);
    const absl::StatusOr<at::Tensor> tensor =
        rescued != options_.rescued.end() ? rescued->second : Restore(operand);
    if (!tensor.ok()) return 0;
    try {
      const at::Tensor stored = StoredElements(*tensor);
      blobs_->push_back(
          at::empty(stored.sizes(), stored.scalar_type()).copy_(stored));
    } catch (const std::exception&) {
      return 0;
    }
    return entry->second = blobs_->size();
  }

  const SliceChoice& choice_;
  const Op& origin_;
  const EncodeOptions& options_;
  std::vector<at::Tensor>* const blobs_;
  pb::Slice slice_;
  absl::flat_hash_map<uint64_t, Storage> storages_;
  absl::flat_hash_set<const Value*> loaded_;
  absl::flat_hash_map<std::pair<const Value*, std::vector<int64_t>>, uint64_t>
      blob_ids_;
};

}  // namespace

pb::Slice EncodeSlice(const SliceChoice& choice, const Op& origin,
                      const EncodeOptions& options,
                      std::vector<at::Tensor>* blobs) {
  return Encoder(choice, origin, options, blobs).Encode();
}

}  // namespace nanhound
