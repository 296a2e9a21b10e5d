#include "tracer/finding/trace_output.h"

#include <ATen/ops/empty.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "proto/base/file.h"
#include "proto/base/text.h"
#include "proto/io/trace_folder.h"
#include "proto/slice.h"
#include "tracer/base/log.h"
#include "tracer/finding/environment.h"

namespace nanhound {
TraceOutput::TraceOutput(const pb::Options& options)
    : folder_(options.output_dir()),
      run_id_(options.run_id()),
      start_time_ns_(absl::GetCurrentTimeNanos()) {}

bool TraceOutput::Open(pb::Header header) {
  tried_ = true;
  // Programs clear their output folder, which may hold ours.
  const bool deleted =
      writer_ && access(writer_->path().c_str(), F_OK) != 0 && errno == ENOENT;
  if (deleted && wrote_finding_) NoteLoss("the program deleted the trace");
  // The rank is often set after the first op. A file that holds only summaries
  // is cheap to replace.
  const bool outdated =
      writer_ && !wrote_finding_ &&
      std::tuple(header.rank(), header.world_size(), header.helper()) !=
          std::tuple(header_.rank(), header_.world_size(), header_.helper()) &&
      header.world_size() >= header_.world_size();
  if (writer_ && !deleted && !outdated) return true;
  const absl::Status status = StartFile(std::move(header));
  if (!status.ok() && !outdated) NoteLoss(status.message());
  return writer_ != nullptr;
}

absl::Status TraceOutput::StartFile(pb::Header header) {
  std::error_code reported_below;
  std::filesystem::create_directories(folder_, reported_below);
  if (!empty_file_.empty()) unlink(std::exchange(empty_file_, "").c_str());
  const std::string path = NewTracePath(folder_, run_id_);
  header.set_run_id(run_id_);
  header.set_start_time_ns(start_time_ns_);
  pb::Record record;
  *record.mutable_header() = header;

  auto writer = TraceWriter::Create(path);
  absl::Status status = writer.status();
  if (status.ok()) status = (*writer)->Write(record);
  if (status.ok()) status = (*writer)->ReserveWriteError();
  if (!status.ok()) {
    if (writer.ok()) unlink(path.c_str());
    // Even a full disk takes an empty file, which shows that a trace is
    // missing.
    if (!writer_ && PrivateFile::Create(path).ok()) empty_file_ = path;
    return status;
  }
  if (writer_ && writer_->path() != path) unlink(writer_->path().c_str());
  writer_ = *std::move(writer);
  header_ = std::move(header);
  wrote_finding_ = false;
  if (!loss_.empty()) writer_->NoteWriteError(loss_).IgnoreError();
  return absl::OkStatus();
}

void TraceOutput::NoteLoss(absl::string_view cause) {
  if (!loss_.empty()) return;
  loss_ = std::string{cause};
  Tell(absl::StrCat("nanhound: warning: the trace is incomplete (",
                    Printable(cause), "). The program carries on."));
  // If this fails too, the trace will end unfinished.
  if (writer_) writer_->NoteWriteError(cause).IgnoreError();
}

void TraceOutput::Write(Draft draft) {
  const pb::Header process = DescribeProcess(gpu_);
  if (!Open(process)) return;
  wrote_finding_ = true;
  if (!draft.blobs.empty()) WriteBlobs(draft);
  pb::Record record;
  pb::Finding& finding = *record.mutable_finding() = std::move(draft.finding);
  finding.set_time_ns(absl::GetCurrentTimeNanos());
  finding.mutable_environment()->MergeFrom(process.environment());
  absl::Status status = writer_->Write(record);
  if (!status.ok() && finding.has_slice()) {
    // Without its slice, the finding may still fit.
    NoteLoss(status.message());
    finding.clear_slice();
    finding.mutable_slice()->add_cuts(
        "The slice could not be written to the trace.");
    status = writer_->Write(record);
  }
  if (!status.ok()) NoteLoss(status.message());
}

void TraceOutput::WriteBlobs(Draft& draft) {
  std::vector<uint64_t> ids{0};
  absl::Status failure;
  // Faulting in new pages for each blob would take longer than writing it.
  at::Tensor buffer;
  for (at::Tensor& blob : draft.blobs) {
    if (!blob.is_cpu()) {
      const auto bytes = static_cast<int64_t>(blob.nbytes());
      if (!buffer.defined() || buffer.numel() < bytes)
        buffer = at::empty({bytes}, at::kByte);
      blob = buffer.narrow(0, 0, bytes).copy_(blob.view(-1).view(at::kByte));
    }
    const absl::StatusOr<uint64_t> id = writer_->WriteBlob(
        {static_cast<const char*>(blob.const_data_ptr()), blob.nbytes()});
    failure.Update(id.status());
    ids.push_back(id.value_or(0));
    blob_bytes_ += id.ok() ? blob.nbytes() : 0;
    blob.reset();
  }
  pb::Slice& slice = *draft.finding.mutable_slice();
  for (const pb::Op& op : slice.ops()) {
    for (const pb::Tensor* tensor : AllTensors(op)) {
      if (tensor->blob() == 0) continue;
      // It is a part of `slice`, which is ours to change.
      const_cast<pb::Tensor*>(tensor)->set_blob(ids[tensor->blob()]);
    }
  }
  if (failure.ok()) return;
  NoteLoss(failure.message());
  slice.set_inputs_lost(true);
  slice.add_cuts("Some tensors could not be written to the trace.");
}

void TraceOutput::Write(pb::Summary summary) {
  const pb::Header process = DescribeProcess(gpu_);
  if (!Open(process)) return;
  pb::Record record;
  *record.mutable_summary() = std::move(summary);
  *record.mutable_summary()->mutable_environment() = process.environment();
  if (const absl::Status status = writer_->Write(record); !status.ok())
    NoteLoss(status.message());
}

}  // namespace nanhound
