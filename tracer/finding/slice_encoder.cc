#include "tracer/finding/slice_encoder.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <exception>
#include <limits>
#include <string>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "proto/base/text.h"
#include "tracer/finding/table_rows.h"
#include "tracer/ops/argument_codec.h"
#include "tracer/site/site_table.h"
#include "tracer/tape/restore.h"
#include "tracer/tape/scan_item.h"

namespace nanhound {
namespace {

// Kernels choose their code by alignment, so a replay must have the same.
constexpr int64_t kAlignment = 256;

using Member = SliceChoice::Member;

bool IsKept(const Member& member, const Operand& operand) {
  return member.positions.empty() || operand.position < 0 ||
         member.positions.contains(operand.position);
}

class Encoder {
 public:
  Encoder(const SliceChoice& choice, const Op& origin,
          const EncodeOptions& options, std::vector<at::Tensor>* blobs)
      : choice_(choice), origin_(origin), options_(options), blobs_(blobs) {}

  pb::Slice Encode() && {
    for (const std::string& cut : choice_.cuts) slice_.add_cuts(cut);
    PlanStorages();
    for (const auto& [sequence, member] : choice_.members) EncodeOp(member);
    slice_.set_ancestors_cut(choice_.ancestors_cut);
    slice_.set_chain_cut(choice_.chain_cut);
    slice_.set_batch_cut(!choice_.boxes.empty());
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
      const Extent extent = RegionOf(operand, choice_.BoxOf(operand)).extent;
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
    for (const Operand* input : inputs) Load(op, *input, index);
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
      const bool save = is_origin ? !choice_.partial.contains(&output)
                                  : SavesDraw(op, output, member.on_chain);
      *encoded->mutable_tensor() =
          EncodeTensor(output, choice_.BoxOf(output), save);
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
    const Op& op = *member.op;
    Stack stack =
        RebuildArguments(op, {member.positions.begin(), member.positions.end()},
                         [&](const Operand& input) {
                           inputs.push_back(&input);
                           return placeholder;
                         });
    if (!op.outputs.empty() && choice_.boxes.contains(op.outputs.data())) {
      const Operand& first = op.outputs.front();
      ResizeArguments(op.kind()->info,
                      Narrow(first, choice_.BoxOf(first)).sizes(), &stack);
    }
    auto next = inputs.begin();
    const auto fill = [&](pb::Argument* argument) {
      if (!argument->has_tensor()) return;
      const Operand& input = **next++;
      *argument->mutable_tensor() =
          EncodeTensor(input, choice_.BoxOf(input),
                       save && !choice_.tables.contains(&input));
      if (input.opaque || op.has_sparse) {
        argument->set_unsupported("sparse, nested, meta or subclass tensor");
      }
    };
    const auto& schema = op.kind()->info.schema().arguments();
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

  void Load(const Op& op, const Operand& input, int index) {
    if (!input.value || choice_.ComputesAll(*input.value)) return;
    if (choice_.tables.contains(&input) && options_.save_tensors) {
      const std::vector<Box> runs = RowsRead(OpDims(op, -1), choice_);
      for (const Box& rows : runs) AddLoad(input, rows, index);
      slice_.add_cuts(absl::StrCat("Of the table of ", op.kind()->info.name(),
                                   ", only the rows that it read are saved."));
      return;
    }
    const Box box = choice_.BoxOf(input);
    std::vector<Region>& loaded = loaded_[input.value.get()];
    Region region = RegionOf(input, box);
    if (absl::c_linear_search(loaded, region)) return;
    loaded.push_back(std::move(region));
    AddLoad(input, box, index);
  }

  void AddLoad(const Operand& input, const Box& box, int index) {
    bool partly_computed = false;
    ForEachWrite(*input.value, [&](const Value& write) {
      partly_computed |= choice_.Computes(write);
    });
    // The ops that compute its other parts must write over the load.
    const int first_writer = storages_[input.storage].first_writer;
    const bool early = partly_computed && first_writer >= 0;
    auto& loads =
        *slice_.mutable_ops(early ? first_writer : index)->mutable_loads();
    loads.Add(EncodeTensor(input, box, /*save=*/true));
    if (loads.rbegin()->blob() == 0) slice_.set_inputs_lost(true);
    if (early) {
      std::rotate(loads.pointer_begin(), loads.pointer_end() - 1,
                  loads.pointer_end());
    }
  }

  pb::Tensor EncodeTensor(const Operand& whole, const Box& box, bool save) {
    const Operand part = Narrow(whole, box);
    pb::Tensor out;
    out.set_dtype(DtypeName(part.dtype));
    out.mutable_sizes()->Add(part.sizes().begin(), part.sizes().end());
    out.mutable_strides()->Add(part.strides().begin(), part.strides().end());
    out.set_conjugate(part.conjugate);
    out.set_negative(part.negative);
    if (part.sizes() != whole.sizes()) {
      out.mutable_whole_sizes()->Add(whole.sizes().begin(),
                                     whole.sizes().end());
      for (const IndexRange& range : box) out.add_start(range.begin);
    }
    if (part.storage == 0) {  // It has no elements.
      out.set_storage(slice_.storages_size());
      slice_.add_storages()->set_device(part.device.str());
      return out;
    }
    const Storage& storage = storages_[part.storage];
    out.set_storage(storage.index);
    out.set_offset(part.offset -
                   storage.extent.begin / c10::elementSize(part.dtype));
    if (!whole.value) return out;
    if (whole.value->measured) {
      *out.mutable_census() = ToProto(whole.value->census);
    }
    if (save && options_.save_tensors) out.set_blob(Save(whole, part));
    return out;
  }

  uint64_t Save(const Operand& whole, const Operand& part) {
    std::vector<int64_t> layout(part.shape.begin(), part.shape.end());
    layout.push_back(part.offset);
    const auto [entry, added] =
        blob_ids_.try_emplace({whole.value.get(), std::move(layout)}, 0);
    if (!added) return entry->second;
    if (saved_bytes_ + part.bytes() > options_.budget) return 0;
    const auto rescued = options_.rescued.find(&whole);
    const absl::StatusOr<at::Tensor> tensor =
        rescued != options_.rescued.end() ? rescued->second : Restore(part);
    if (!tensor.ok()) return 0;
    try {
      const at::Tensor stored = StoredElements(*tensor);
      blobs_->push_back(
          at::empty(stored.sizes(), stored.scalar_type()).copy_(stored));
    } catch (const std::exception&) {
      return 0;
    }
    saved_bytes_ += part.bytes();
    return entry->second = blobs_->size();
  }

  const SliceChoice& choice_;
  const Op& origin_;
  const EncodeOptions& options_;
  std::vector<at::Tensor>* const blobs_;
  pb::Slice slice_;
  absl::flat_hash_map<uint64_t, Storage> storages_;
  absl::flat_hash_map<const Value*, std::vector<Region>> loaded_;
  int64_t saved_bytes_ = 0;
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
