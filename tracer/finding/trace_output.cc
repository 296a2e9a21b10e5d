#include "tracer/finding/trace_output.h"

#include <utility>

#include "absl/time/clock.h"
#include "proto/io/trace_folder.h"
#include "tracer/finding/environment.h"

namespace nanhound {
namespace {

template <typename Visit>
void ForEachTensorIn(pb::Slice& slice, Visit&& visit) {
  for (pb::Op& op : *slice.mutable_ops()) {
    for (pb::Tensor& load : *op.mutable_loads()) visit(load);
    for (pb::Output& output : *op.mutable_outputs()) {
      visit(*output.mutable_tensor());
    }
    for (pb::Argument& argument : *op.mutable_arguments()) {
      if (argument.has_tensor()) visit(*argument.mutable_tensor());
      if (!argument.has_list()) continue;
      for (pb::Argument& item : *argument.mutable_list()->mutable_items()) {
        if (item.has_tensor()) visit(*item.mutable_tensor());
      }
    }
  }
}

}  // namespace

TraceOutput::TraceOutput(const pb::Options& options, Coverage* coverage)
    : folder_(options.output_dir()),
      run_id_(options.run_id()),
      start_time_ns_(absl::GetCurrentTimeNanos()),
      coverage_(coverage) {}

bool TraceOutput::Open() {
  if (writer_) return true;
  tried_ = true;
  auto writer = TraceWriter::Create(NewTracePath(folder_, run_id_));
  if (!writer.ok()) {
    coverage_->Fault(Gap::kTraceNotCreated, writer.status().message());
    return false;
  }
  writer_ = *std::move(writer);
  pb::Record record;
  *record.mutable_header() = DescribeProcess(gpu_);
  record.mutable_header()->set_run_id(run_id_);
  record.mutable_header()->set_start_time_ns(start_time_ns_);
  WriteRecord(record);
  return true;
}

void TraceOutput::Write(Draft draft) {
  if (!Open()) return;
  if (!draft.blobs.empty()) WriteBlobs(draft);
  pb::Record record;
  pb::Finding& finding = *record.mutable_finding() = std::move(draft.finding);
  finding.set_time_ns(absl::GetCurrentTimeNanos());
  finding.mutable_environment()->MergeFrom(DescribeProcess(gpu_).environment());
  WriteRecord(record);
}

void TraceOutput::WriteBlobs(Draft& draft) {
  std::vector<uint64_t> ids{0};
  absl::Status failure;
  for (at::Tensor& blob : draft.blobs) {
    const absl::StatusOr<uint64_t> id = writer_->WriteBlob(
        {static_cast<const char*>(blob.const_data_ptr()), blob.nbytes()});
    failure.Update(id.status());
    ids.push_back(id.value_or(0));
    blob_bytes_ += id.ok() ? blob.nbytes() : 0;
    blob.reset();
  }
  pb::Slice& slice = *draft.finding.mutable_slice();
  ForEachTensorIn(
      slice, [&](pb::Tensor& tensor) { tensor.set_blob(ids[tensor.blob()]); });
  if (failure.ok()) return;
  coverage_->Fault(Gap::kTensorsNotSaved, failure.message());
  slice.set_inputs_lost(true);
  slice.add_cuts("Some tensors could not be written to the trace.");
}

void TraceOutput::Write(pb::Summary summary) {
  if (!Open()) return;
  pb::Record record;
  *record.mutable_summary() = std::move(summary);
  *record.mutable_summary()->mutable_environment() =
      DescribeProcess(gpu_).environment();
  WriteRecord(record);
}

void TraceOutput::WriteRecord(const pb::Record& record) {
  if (const absl::Status status = writer_->Write(record); !status.ok()) {
    coverage_->Fault(Gap::kRecordNotSaved, status.message());
  }
}

}  // namespace nanhound
