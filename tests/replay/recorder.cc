#include "tests/replay/recorder.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/tensor.h>

#include <cstdlib>
#include <utility>

#include "absl/strings/str_split.h"
#include "gtest/gtest.h"
#include "proto/base/status_macros.h"
#include "replay/measure.h"
#include "tracer/ops/argument_codec.h"

namespace nanhound::replay {
namespace {

template <typename T>
T ValueOrFail(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *std::move(result);
}

Stack WithDefaults(const c10::FunctionSchema& schema, Stack stack,
                   const Recorder::Keywords& keywords) {
  while (stack.size() < schema.arguments().size()) {
    const c10::Argument& argument = schema.arguments()[stack.size()];
    const auto given = keywords.find(argument.name());
    stack.push_back(given != keywords.end()
                        ? given->second
                        : argument.default_value().value_or(c10::IValue()));
  }
  return stack;
}

}  // namespace

at::Tensor Values(const std::vector<double>& values, c10::ScalarType dtype) {
  return at::tensor(values, at::kDouble).to(dtype);
}

at::Tensor Wrapped(double value) {
  return at::native::wrapped_scalar_tensor(value);
}

Recorder::Recorder() {
  std::string folder = testing::TempDir() + "replay-XXXXXX";
  folder_ = mkdtemp(folder.data());
  writer_ = ValueOrFail(TraceWriter::Create(folder_ / "test.trace"));
  pb::Record record;
  record.mutable_header()->set_run_id("run");
  EXPECT_TRUE(writer_->Write(record).ok());
}

Recorder::~Recorder() {
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

pb::Tensor Recorder::Describe(const at::Tensor& tensor) {
  uint32_t storage = 0;
  while (storage < storages_.size() &&
         !storages_[storage].is_alias_of(tensor.storage())) {
    ++storage;
  }
  if (storage == storages_.size()) {
    storages_.push_back(tensor.storage());
    slice().add_storages()->set_device("cpu");
  }
  slice()
      .mutable_storages(static_cast<int>(storage))
      ->set_bytes(tensor.storage().nbytes());
  pb::Tensor out;
  out.set_dtype(DtypeName(tensor.scalar_type()));
  out.mutable_sizes()->Add(tensor.sizes().begin(), tensor.sizes().end());
  out.mutable_strides()->Add(tensor.strides().begin(), tensor.strides().end());
  out.set_offset(tensor.storage_offset());
  out.set_storage(storage);
  out.set_conjugate(tensor.is_conj());
  if (IsFloatOrComplex(tensor)) {
    const Stats stats = Measure(tensor);
    out.mutable_census()->set_max_abs(stats.max_abs);
    out.mutable_census()->set_nan(stats.nan);
    out.mutable_census()->set_pos_inf(stats.pos_inf);
    out.mutable_census()->set_neg_inf(stats.neg_inf);
  }
  const at::Tensor stored = StoredElements(tensor).contiguous();
  if (stored.numel() > 0) {
    out.set_blob(ValueOrFail(writer_->WriteBlob(
        {static_cast<const char*>(stored.const_data_ptr()), stored.nbytes()})));
  }
  return out;
}

void Recorder::FillTensors(const c10::IValue& value, pb::Argument* argument,
                           pb::Op* op) {
  if (argument->has_tensor()) {
    *argument->mutable_tensor() = Describe(value.toTensor());
    if (!computed_.contains(argument->tensor().storage())) {
      *op->add_loads() = argument->tensor();
    }
  }
  for (int i = 0; i < argument->list().items_size(); ++i) {
    FillTensors(value.toListRef()[i],
                argument->mutable_list()->mutable_items(i), op);
  }
}

void Recorder::AddOutput(const at::Tensor& tensor, size_t index, bool in_place,
                         pb::Op* op) {
  pb::Output* output = op->add_outputs();
  *output->mutable_tensor() = Describe(tensor);
  output->set_index(index);
  output->set_in_place(in_place);
  computed_.insert(output->tensor().storage());
}

at::Tensor Recorder::Op(const std::string& name, const Stack& arguments,
                        const Keywords& keywords) {
  const std::pair<std::string, std::string> parts = absl::StrSplit(name, '.');
  const OpInfo info(c10::Dispatcher::singleton().findSchemaOrThrow(
      parts.first.c_str(), parts.second.c_str()));
  pb::Op* op = slice().add_ops();
  op->set_overload(parts.second);
  op->set_on_chain(on_chain_);
  pb::Site* site = op->mutable_site();
  site->set_op(parts.first);
  site->mutable_frame()->set_file("model.py");
  site->mutable_frame()->set_line(slice().ops_size());
  *site->mutable_source() = site->frame();

  const Stack stack = WithDefaults(info.schema(), arguments, keywords);
  for (size_t i = 0; i < stack.size(); ++i) {
    pb::Argument* argument = op->add_arguments();
    *argument = EncodeArgument(info.schema().arguments()[i], stack[i]);
    FillTensors(stack[i], argument, op);
  }
  Stack results = stack;
  try {
    info.Call(&results);
  } catch (const std::exception& error) {
    // Ops built on the stable ABI throw a plain std::runtime_error.
    const auto* torchs = dynamic_cast<const c10::Error*>(&error);
    op->set_error(torchs ? torchs->what_without_backtrace() : error.what());
    return {};
  }
  std::vector<at::Tensor> written;
  size_t index = 0;
  for (size_t i = 0; i < stack.size(); ++i) {
    for (const at::Tensor& tensor : TensorsOf(stack[i])) {
      if (info.AccessTo(i, stack).writes) {
        AddOutput(written.emplace_back(tensor), index, /*in_place=*/true, op);
      }
      ++index;
    }
  }
  index = 0;
  for (const at::Tensor& tensor : TensorsOf(results)) {
    if (written.empty() || !tensor.is_same(written[0])) {
      AddOutput(written.emplace_back(tensor), index, /*in_place=*/false, op);
    }
    ++index;
  }
  return written.at(0);
}

at::Tensor Recorder::Origin(pb::Kind kind, const std::string& name,
                            const Stack& arguments, const Keywords& keywords) {
  on_chain_ = true;
  slice().set_origin(slice().ops_size());
  at::Tensor result = Op(name, arguments, keywords);
  finding_.set_kind(kind);
  *finding_.mutable_site() = slice().ops().rbegin()->site();
  return result;
}

void Recorder::PretendGpu() {
  for (pb::Storage& storage : *slice().mutable_storages())
    storage.set_device("cuda:3");
}

std::string Recorder::Save() {
  if (writer_ != nullptr) {
    const int last = slice().ops_size() - 1;
    if (last >= 0 && slice().sinks().empty() && !op(last).outputs().empty()) {
      slice().add_sinks()->set_op(last);
    }
    pb::Record record;
    *record.mutable_finding() = finding_;
    EXPECT_TRUE(writer_->Write(record).ok());
    record.mutable_summary()->set_finished(true);
    EXPECT_TRUE(writer_->Write(record).ok());
    writer_.reset();
  }
  return folder_ / "test.trace";
}

absl::Status Recorder::Open() {
  if (replayer_ != nullptr) return absl::OkStatus();
  NANHOUND_ASSIGN_OR_RETURN(reader_, TraceReader::Open(Save()));
  NANHOUND_ASSIGN_OR_RETURN(
      replayer_, Replayer::Create(reader_->findings().at(0), *reader_, "cpu"));
  return absl::OkStatus();
}

absl::StatusOr<Diagnosis> Recorder::TryDiagnose(
    const std::vector<std::string>& what_ifs) {
  NANHOUND_RETURN_IF_ERROR(Open());
  return replay::Diagnose(*replayer_, what_ifs);
}

Diagnosis Recorder::Diagnose(const std::vector<std::string>& what_ifs) {
  return ValueOrFail(TryDiagnose(what_ifs));
}

pb::Bisection Recorder::Bisect(const pb::Fix& from, bool margin) {
  if (const absl::Status status = Open(); !status.ok())
    return ValueOrFail<pb::Bisection>(status);
  return ValueOrFail(replay::Bisect(*replayer_, from, margin));
}

bool Recorder::Cures(const std::vector<int>& lines) {
  if (const absl::Status status = Open(); !status.ok())
    return ValueOrFail<bool>(status);
  PrecisionPlan plan = {.promoted = std::vector<bool>(slice().ops_size())};
  for (const int line : lines) plan.promoted.at(line - 1) = true;
  return ValueOrFail(replayer_->Try(plan)).cures;
}

void RecordOverflow(Recorder& recorder) {
  at::Tensor x =
      recorder.Op("aten::mul.Tensor", {Half({1, 150, 3}), Wrapped(2)});
  x = recorder.Origin(pb::KIND_OVERFLOW, "aten::mul.Tensor", {x, x});
  x = recorder.Op("aten::div.Tensor", {x, Wrapped(1000)});
  recorder.Op("aten::sum", {x});
}

void RecordLostEpsilon(Recorder& recorder) {
  at::Tensor spread =
      recorder.Op("aten::sub.Tensor", {Half({3, 2}), Half({1, 2})});
  spread = recorder.Op("aten::add.Tensor", {spread, Wrapped(1e-8)});
  const at::Tensor scores =
      recorder.Op("aten::mul.Tensor", {Half({1, 0}), Half({1, 5})});
  recorder.Op("aten::sum", {recorder.Origin(pb::KIND_NAN, "aten::div.Tensor",
                                            {scores, spread})});
}

}  // namespace nanhound::replay
