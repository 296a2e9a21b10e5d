#include "tracer/finding/batch_rows.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "tracer/provenance/birth_ops.h"
#include "tracer/tape/op_part.h"
#include "tracer/tape/tensor_facts.h"

namespace nanhound {
namespace {

// Enough for the batches that a trainer fetches ahead to accumulate over.
constexpr size_t kMaxParts = 1024;
constexpr size_t kMaxRows = 64;

// The way back from the bad elements, latest op first.
class Walk {
 public:
  Walk(const Batches& batches, int64_t step) : batches_(batches), step_(step) {}

  void From(const Shared<Op>& op, const Operand& operand, const Box& box) {
    narrow_ = box != WholeBox(operand);
    const bool is_output = operand.value->producer.lock() == op;
    is_output ? ThroughOp(*op, operand, box) : ToWriters(*op, operand, box);
    while (!pending_.empty()) {
      const auto next = pending_.extract(std::prev(pending_.end()));
      const auto& [writer, its_box] = next.mapped();
      ThroughOp(*writer, writer->outputs[next.key().second], its_box);
    }
  }

  void Describe(pb::Finding* finding) const {
    if (batch_ != nullptr) {
      if (rows_.size() == batch_->indices.size() && rows_.size() > 1) return;
      batch_->Name(std::vector(rows_.begin(), rows_.end()), finding);
    } else if (static_cast<int64_t>(model_rows_.size()) < model_batch_ &&
               model_rows_.size() <= kMaxRows) {
      finding->mutable_rows()->Add(model_rows_.begin(), model_rows_.end());
    }
  }

 private:
  void ThroughOp(const Op& op, const Operand& output, const Box& box) {
    const OpDims dims(op, op.PositionOf(output));
    const OpInfo& info = op.kind()->info;
    if (info.stem() == "cat" || info.stem() == "stack")
      return ThroughJoin(op, output, box);
    LabelRanges ranges;
    for (size_t dim = 0; dim < box.size(); ++dim) {
      const int label = dims.LabelOf(output, dim);
      if (label != kNoLabel && box[dim].size() < output.sizes()[dim])
        ranges[label] = box[dim];
    }
    for (const Operand* input : dims.inputs()) {
      if (!input->value) continue;
      // What all rows share says nothing about which is to blame.
      const Box part = dims.BoxOf(*input, ranges);
      if (!narrow_ || part != WholeBox(*input) || box == WholeBox(output))
        ToWriters(op, *input, part);
    }
  }

  // It is how samples of different sizes become a batch.
  void ThroughJoin(const Op& op, const Operand& output, const Box& box) {
    const auto rank = static_cast<int64_t>(box.size());
    const int64_t dim = (op.arguments[1].toInt() + rank) % rank;
    int64_t begin = 0;
    for (const Operand& input : op.inputs) {
      if (input.slot != 0 || !input.value) continue;
      const bool stacks = input.sizes().size() < output.sizes().size();
      const int64_t size = stacks ? 1 : input.sizes()[dim];
      Box part = box;
      part[dim] =
          IndexRange{box[dim].begin - begin, box[dim].end - begin}.Overlap(
              {0, size});
      begin += size;
      if (part[dim].size() <= 0) continue;
      if (stacks) part.erase(part.begin() + dim);
      ToWriters(op, input, part);
    }
  }

  void ToWriters(const Op& reader, const Operand& input, const Box& box) {
    if (input.role.type != pb::Damage::NONE) return;
    const Extent extent = RegionOf(input, box).extent;
    if (const BatchPart* part = batches_.Find(input.storage, extent))
      return AddRows(*part, extent);
    ForEachWrite(*input.value, [&](const Value& write) {
      Shared<Op> writer = write.producer.lock();
      if (!writer || write.step < step_ ||
          writer->context.phase == pb::OPTIMIZER)
        return;
      const Operand& output = writer->outputs[write.output];
      const std::optional<Box> written = BoxAround(input, box, output);
      if (!written) return;
      if (writer->context.own.module == 0 && reader.context.own.module != 0 &&
          reader.context.phase == pb::FORWARD) {
        AddModelRows(output, *written);
      }
      Box& hull =
          pending_
              .try_emplace({writer->sequence, write.output}, writer, *written)
              .first->second.second;
      for (size_t dim = 0; dim < hull.size(); ++dim)
        hull[dim] = hull[dim].Hull((*written)[dim]);
    });
  }

  void AddRows(const BatchPart& part, const Extent& extent) {
    const auto size = static_cast<int64_t>(part.samples->indices.size());
    IndexRange rows{part.row, part.row + 1};
    if (part.row_bytes > 0) {
      rows =
          IndexRange{(extent.begin - part.extent.begin) / part.row_bytes,
                     (extent.end - 1 - part.extent.begin) / part.row_bytes + 1}
              .Overlap({0, size});
      if (rows.size() == size && size > 1) return;
    }
    if (batch_ != nullptr && batch_ != part.samples.get()) return;
    batch_ = part.samples.get();
    for (int64_t row = rows.begin; row < rows.end; ++row) rows_.insert(row);
  }

  // With no DataLoader, the batch is what the outermost module was given.
  void AddModelRows(const Operand& given, const Box& box) {
    if (box.size() < 2 || box[0].size() == given.sizes()[0]) return;
    if (model_batch_ != 0 && model_batch_ != given.sizes()[0]) return;
    model_batch_ = given.sizes()[0];
    for (int64_t row = box[0].begin;
         row < box[0].end && model_rows_.size() <= kMaxRows; ++row) {
      model_rows_.insert(row);
    }
  }

  const Batches& batches_;
  const int64_t step_;
  bool narrow_ = false;
  // By the op's sequence number and which of its outputs.
  std::map<std::pair<uint64_t, size_t>, std::pair<Shared<Op>, Box>> pending_;
  const Samples* batch_ = nullptr;
  std::set<int64_t> rows_;
  int64_t model_batch_ = 0;
  std::set<int64_t> model_rows_;
};

}  // namespace

void Samples::Name(absl::Span<const int64_t> rows, pb::Finding* finding) const {
  for (const int64_t row : rows) {
    finding->add_rows(row);
    finding->add_samples(indices[row]);
  }
  if (!in_order && !rows.empty() && rows.size() < indices.size())
    finding->mutable_batch_samples()->Add(indices.begin(), indices.end());
}

void Batches::Add(BatchPart part) {
  if (!part.owner.expired()) {
    AddOwner({part.owner, part.samples,
              part.row_bytes > 0 ? part.extent.bytes() : 0});
  }
  if (parts_.size() == kMaxParts) parts_.pop_back();
  parts_.push_front(std::move(part));
}

void Batches::AddTwin(const c10::StorageImpl* owner, int64_t begin,
                      uint64_t storage) {
  std::vector<BatchPart> twins;
  for (const BatchPart& part : parts_) {
    if (part.owner._unsafe_get_target() != owner || part.storage == storage)
      continue;
    twins.push_back({c10::Storage().getWeakStorageImpl(),
                     storage,
                     {part.extent.begin - begin, part.extent.end - begin},
                     part.row_bytes,
                     part.row,
                     part.samples});
  }
  for (auto twin = twins.rbegin(); twin != twins.rend(); ++twin)
    Add(std::move(*twin));
}

const BatchPart* Batches::Find(uint64_t storage, const Extent& extent) const {
  const auto found =
      std::find_if(parts_.begin(), parts_.end(), [&](const BatchPart& part) {
        return part.storage == storage && part.extent.Overlaps(extent);
      });
  return found == parts_.end() ? nullptr : &*found;
}

void Batches::AddOwner(Owner owner) {
  if (owners_.size() > 2 * live_owners_) {
    absl::erase_if(owners_, [](const auto& known) {
      return known.second.storage.expired();
    });
    live_owners_ = owners_.size();
  }
  const c10::StorageImpl* key = owner.storage._unsafe_get_target();
  owners_.insert_or_assign(key, std::move(owner));
}

void Batches::AddResult(Arguments arguments, const at::Tensor& result) {
  if (!IsPlain(result)) return;
  BatchView made{.has_samples_first = true};
  for (const c10::IValue& argument : arguments) {
    if (!argument.isTensor()) continue;
    const BatchView view = ViewOf(argument.toTensor());
    if (!view.samples) continue;
    if (made.samples && made.samples != view.samples) return;
    made.samples = view.samples;
    // Broadcasting moves its rows to another dimension.
    made.has_samples_first &=
        view.has_samples_first && argument.toTensor().dim() == result.dim();
  }
  if (!made.samples) return;
  const c10::Storage& storage = StorageOf(result);
  AddOwner(
      {storage.getWeakStorageImpl(), std::move(made.samples),
       made.has_samples_first ? static_cast<int64_t>(storage.nbytes()) : 0});
}

BatchView Batches::ViewOf(const at::Tensor& tensor) const {
  if (!IsPlain(tensor)) return {};
  const auto found = owners_.find(StorageOf(tensor).unsafeGetStorageImpl());
  if (found == owners_.end()) return {};
  const Owner& owner = found->second;
  return {owner.samples,
          owner.bytes > 0 && tensor.dim() > 0 &&
              tensor.size(0) * tensor.stride(0) * tensor.element_size() >=
                  owner.bytes};
}

void Batches::Locate(const Shared<Op>& op, const Operand& operand,
                     absl::Span<const Box> boxes, pb::Finding* finding) const {
  Walk walk(*this, op->context.step);
  for (const Box& box : boxes) walk.From(op, operand, box);
  walk.Describe(finding);
}

}  // namespace nanhound
