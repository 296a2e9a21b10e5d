#include "replay/slice_check.h"

#include <algorithm>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/numeric/int128.h"
#include "absl/strings/str_cat.h"
#include "proto/base/status_macros.h"
#include "proto/base/text.h"
#include "proto/dtype.h"
#include "proto/op_safety.h"
#include "proto/slice.h"

namespace nanhound::replay {
namespace {

constexpr int64_t kBeginAlignment = 4096;
constexpr int64_t kWidestElementBytes = 16;

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(Printable(absl::StrCat(parts...)));
}

bool InRange(int64_t value) { return value >= 0 && value <= kMaxStorageBytes; }

absl::Status CheckShape(const pb::Tensor& tensor) {
  if (tensor.sizes_size() != tensor.strides_size()) {
    return Invalid("a tensor has ", tensor.sizes_size(), " sizes but ",
                   tensor.strides_size(), " strides");
  }
  if (tensor.sizes_size() > kMaxDimensions) {
    return Invalid("a tensor has over ", kMaxDimensions, " dimensions");
  }
  if (!absl::c_all_of(tensor.sizes(), InRange) ||
      !absl::c_all_of(tensor.strides(), InRange) || !InRange(tensor.offset())) {
    return Invalid("a tensor has a negative or huge size, stride or offset");
  }
  if (tensor.start_size() != tensor.whole_sizes_size() ||
      (tensor.start_size() > 0 && tensor.start_size() != tensor.sizes_size()) ||
      !absl::c_all_of(tensor.start(), InRange)) {
    return Invalid("a part of a tensor has an impossible place in the whole");
  }
  absl::int128 elements = 1;
  for (const int64_t size : tensor.sizes()) {
    elements *= std::max<int64_t>(size, 1);
    if (elements > kMaxElements) {
      return Invalid("a tensor has over ", kMaxElements, " elements");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckBlob(const pb::Tensor& tensor, const Dtype& dtype,
                       BlobSizes blob_sizes) {
  if (tensor.blob() == 0) return absl::OkStatus();
  uint64_t needed = dtype.bytes;
  for (const int64_t size : StoredSizes(tensor)) needed *= size;
  NANHOUND_ASSIGN_OR_RETURN(const uint64_t saved, blob_sizes(tensor.blob()));
  if (saved == needed) return absl::OkStatus();
  return Invalid("a tensor of ", needed, " bytes has ", saved, " bytes saved");
}

absl::Status CheckTensor(const pb::Tensor& tensor, const pb::Slice& slice,
                         BlobSizes blob_sizes, SliceLayout* layout) {
  const Dtype* dtype = FindDtype(tensor.dtype());
  if (dtype == nullptr) return Invalid("'", tensor.dtype(), "' is no dtype");
  if (tensor.conjugate() && !absl::StartsWith(dtype->name, "complex")) {
    return Invalid("a real tensor is marked as conjugate");
  }
  if (tensor.storage() >= layout->storages.size()) {
    return Invalid("there is no storage ", tensor.storage());
  }
  NANHOUND_RETURN_IF_ERROR(CheckShape(tensor));
  NANHOUND_RETURN_IF_ERROR(CheckBlob(tensor, *dtype, blob_sizes));
  if (absl::c_linear_search(tensor.sizes(), 0)) return absl::OkStatus();

  absl::int128 end = tensor.offset() + 1;
  for (int i = 0; i < tensor.sizes_size(); ++i) {
    end += absl::int128(tensor.sizes(i) - 1) * tensor.strides(i);
  }
  end *= dtype->bytes;
  const uint64_t bytes =
      slice.storages(static_cast<int>(tensor.storage())).bytes();
  if (bytes > kMaxStorageBytes) {
    return Invalid("a storage has over ", kMaxStorageBytes, " bytes");
  }
  if (end > bytes) {
    return Invalid("a tensor reaches past the ", bytes,
                   " bytes of its storage");
  }
  Extent& extent = layout->storages[tensor.storage()];
  const int64_t begin =
      tensor.offset() * dtype->bytes / kBeginAlignment * kBeginAlignment;
  const int64_t padded = (static_cast<int64_t>(end) + kWidestElementBytes - 1) /
                         kWidestElementBytes * kWidestElementBytes;
  extent.begin = extent.end == 0 ? begin : std::min(extent.begin, begin);
  extent.end = std::max(extent.end, padded);
  return absl::OkStatus();
}

void NoteUse(const pb::Tensor& tensor, int op, Extent* extent) {
  if (extent->first_op < 0) {
    extent->first_op = op;
    extent->dtype = tensor.dtype();
  }
  extent->last_op = op;
  if (extent->dtype != tensor.dtype()) extent->dtype.clear();
}

absl::Status CheckOp(const pb::Slice& slice, int index, BlobSizes blob_sizes,
                     SliceLayout* layout) {
  const pb::Op& op = slice.ops(index);
  if (const auto refusal = RefusalToRun(op.site().op())) {
    return absl::PermissionDeniedError(
        absl::StrCat("it is refused, because ", *refusal));
  }
  for (const pb::Tensor* tensor : AllTensors(op)) {
    NANHOUND_RETURN_IF_ERROR(CheckTensor(*tensor, slice, blob_sizes, layout));
    NoteUse(*tensor, index, &layout->storages[tensor->storage()]);
  }
  const size_t arguments = TensorArguments(op).size();
  for (const pb::Output& output : op.outputs()) {
    if (output.in_place() && output.index() >= arguments) {
      return Invalid("it writes tensor ", output.index(), " of ", arguments);
    }
  }
  return absl::OkStatus();
}

absl::Status CheckIndices(const pb::Slice& slice) {
  if (slice.ops_size() > kMaxOpsOfSlice) {
    return Invalid("the slice has over ", kMaxOpsOfSlice, " ops");
  }
  if (slice.sinks_size() > kMaxSinks) {
    return Invalid("the slice has over ", kMaxSinks, " sinks");
  }
  const auto ops = static_cast<uint32_t>(slice.ops_size());
  if (slice.origin() >= ops) {
    return Invalid("the origin is op ", slice.origin(), " of ", ops);
  }
  for (const pb::Slice::Sink& sink : slice.sinks()) {
    if (sink.op() >= ops ||
        sink.output() >=
            static_cast<uint32_t>(
                slice.ops(static_cast<int>(sink.op())).outputs_size())) {
      return Invalid("a sink is output ", sink.output(), " of op ", sink.op(),
                     ", which the slice does not have");
    }
  }
  return absl::OkStatus();
}

int64_t PeakBytes(const std::vector<Extent>& storages, int ops) {
  std::vector<absl::int128> change(ops + 1, 0);
  for (const Extent& extent : storages) {
    if (extent.first_op < 0) continue;
    change[extent.first_op] += extent.end - extent.begin;
    change[extent.last_op + 1] -= extent.end - extent.begin;
  }
  absl::int128 live = 0;
  absl::int128 peak = 0;
  for (const absl::int128 bytes : change) {
    live += bytes;
    peak = std::max(peak, live);
  }
  return static_cast<int64_t>(std::min<absl::int128>(peak, INT64_MAX));
}

}  // namespace

absl::StatusOr<SliceLayout> CheckSlice(const pb::Slice& slice,
                                       BlobSizes blob_sizes) {
  NANHOUND_RETURN_IF_ERROR(CheckIndices(slice));
  SliceLayout layout;
  layout.storages.resize(slice.storages_size());
  for (int i = 0; i < slice.ops_size(); ++i) {
    const absl::Status status = CheckOp(slice, i, blob_sizes, &layout);
    if (!status.ok()) return AboutOp(slice, i, status);
  }
  for (const pb::Slice::Subject& subject : slice.subjects()) {
    NANHOUND_RETURN_IF_ERROR(
        CheckTensor(subject.tensor(), slice, blob_sizes, &layout));
    if (std::cmp_greater_equal(subject.op(), slice.ops_size()) ||
        layout.storages[subject.tensor().storage()].first_op < 0 ||
        !pb::Slice::Subject::Type_IsValid(subject.type())) {
      return Invalid("a tensor to compare belongs to no op of the slice");
    }
  }
  layout.peak_bytes = PeakBytes(layout.storages, slice.ops_size());
  return layout;
}

}  // namespace nanhound::replay
