#include "tracer/finding/launch_inputs.h"

#include <exception>
#include <string>

#include "absl/strings/str_cat.h"
#include "tracer/ops/argument_codec.h"
#include "tracer/tape/restore.h"

namespace nanhound {
namespace {

// The tape holds it, so no other tensor can have taken its address since.
const Operand* LastOperandAt(int64_t pointer, uint64_t before,
                             const std::deque<Shared<Op>>& tape) {
  for (auto op = tape.rbegin(); op != tape.rend(); ++op) {
    if ((*op)->sequence >= before) continue;
    for (const auto* operands : {&(*op)->outputs, &(*op)->inputs}) {
      for (const Operand& operand : *operands) {
        if (operand.version && !operand.borrowed &&
            reinterpret_cast<int64_t>(operand.address) == pointer) {
          return &operand;
        }
      }
    }
  }
  return nullptr;
}

void AddArgument(const std::string& name, const at::Tensor& tensor,
                 Draft* draft) {
  const at::Tensor elements = tensor.to(at::kCPU).contiguous();
  pb::Slice& slice = *draft->finding.mutable_slice();
  if (slice.ops().empty())
    *slice.add_ops()->mutable_site() = draft->finding.site();
  pb::Argument& argument = *slice.mutable_ops(0)->add_arguments();
  argument.set_name(name);
  pb::Tensor& saved = *argument.mutable_tensor();
  saved.set_dtype(DtypeName(elements.scalar_type()));
  saved.mutable_sizes()->Add(elements.sizes().begin(), elements.sizes().end());
  saved.mutable_strides()->Add(elements.strides().begin(),
                               elements.strides().end());
  saved.set_storage(slice.storages_size());
  pb::Storage& storage = *slice.add_storages();
  storage.set_device(tensor.device().str());
  storage.set_bytes(elements.nbytes());
  draft->blobs.push_back(elements);
  saved.set_blob(draft->blobs.size());
}

}  // namespace

void SaveInputsOfLaunch(const ForeignLaunch& launch, uint64_t written,
                        const std::deque<Shared<Op>>& tape, int64_t budget,
                        Draft* draft) {
  for (size_t i = 0; i < launch.pointers.size(); ++i) {
    const Operand* operand =
        LastOperandAt(launch.pointers[i], launch.sequence, tape);
    if (operand == nullptr || operand->storage == written) continue;
    try {
      const absl::StatusOr<at::Tensor> tensor = Restore(*operand);
      if (!tensor.ok() || std::cmp_greater(tensor->nbytes(), budget)) continue;
      AddArgument(absl::StrCat("pointer_", i), *tensor, draft);
      budget -= static_cast<int64_t>(tensor->nbytes());
    } catch (const std::exception&) {
      // There was no memory for it, and the others may be smaller.
    }
  }
  if (draft->finding.slice().ops().empty()) return;
  draft->finding.mutable_slice()->add_cuts(
      "Of the kernel's inputs, it has those that a recent op made or read, in "
      "that op's shape.");
}

}  // namespace nanhound
