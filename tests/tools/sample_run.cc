#include "tests/tools/sample_run.h"

#include <stdexcept>

#include "absl/strings/substitute.h"
#include "google/protobuf/text_format.h"
#include "proto/io/trace_folder.h"
#include "tools/cli/report/text_report.h"

namespace nanhound {
namespace {

template <typename Message>
Message Parse(const std::string& text) {
  Message message;
  if (!google::protobuf::TextFormat::ParseFromString(text, &message)) {
    throw std::invalid_argument(text);
  }
  return message;
}

void Write(TraceWriter& writer, const pb::Record& record) {
  const absl::Status status = writer.Write(record);
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

}  // namespace

pb::Finding ParseFinding(const std::string& text) {
  return Parse<pb::Finding>(text);
}

pb::Summary ParseSummary(const std::string& text) {
  return Parse<pb::Summary>(text);
}

pb::Finding LlamaOverflow() {
  return ParseFinding(R"(
    kind: KIND_OVERFLOW step: 7 dtype: "float16" autocast: true time_ns: 100
    site {
      op: "aten::mul" module: "model.layers.2.mlp" module_type: "LlamaMLP"
      frame { file: "/lib/modeling_llama.py" line: 175 text: 'self.down_proj(gate * up)' }
      source { file: "/work/train.py" line: 16 user: true }
    }
    element {
      index: [2, 4, 7] sizes: [4, 8, 64] bad: 1 value: inf true_value: 85264
      operands { name: "self" value: 292 } operands { name: "other" value: 292 }
      inputs_finite: true
    }
    path { site { op: "aten::mul" module: "layers.2.mlp" } census { pos_inf: 1 } }
    path { site { op: "aten::mm" module: "layers.2.mlp.down_proj" } census { pos_inf: 9 } }
    path { site { op: "aten::mul" module: "layers.3.input_layernorm" } census { nan: 9 } }
    damage { type: LOSS step: 7 census { nan: 1 } }
    ignored: "GradScaler's overflows in steps 0-6")");
}

SampleRun::SampleRun(int rank, int world_size)
    : scratch_(ScratchFolder::Create().value()),
      writer_(TraceWriter::Create(NewTracePath(folder(), NewRunId(folder())))
                  .value()) {
  Write(*writer_, Parse<pb::Record>(absl::Substitute(
                      R"(header {
    host: "node" pid: 42 rank: $0 world_size: $1 program: "train.py"
    environment { versions { key: "torch" value: "2.11.0" } } })",
                      rank, world_size)));
}

void SampleRun::Add(const pb::Finding& finding) {
  pb::Record record;
  *record.mutable_finding() = finding;
  Write(*writer_, record);
}

void SampleRun::Add(const pb::Summary& summary) {
  pb::Record record;
  *record.mutable_summary() = summary;
  Write(*writer_, record);
  has_summary_ = true;
}

pb::Finding SampleRun::WithSavedMul(pb::Finding finding) {
  const uint64_t self = AddBlob<uint16_t>({0x5CB0, 0x4000, 0x3C00, 0x4200});
  const uint64_t other = AddBlob<uint16_t>({0x5CB0, 0x3C00, 0x4000, 0x4200});
  const uint64_t result = AddBlob<uint16_t>({0x7C00, 0x4000, 0x4000, 0x4880});
  *finding.mutable_slice() = Parse<pb::Slice>(absl::Substitute(
      R"(
    storages { bytes: 8 device: "cuda:0" } storages { bytes: 8 device: "cuda:0" }
    ops {
      site { op: "aten::mul" } overload: "Tensor"
      arguments { name: "self"
        tensor { dtype: "float16" sizes: [2, 2] strides: [2, 1] blob: $0 } }
      arguments { name: "other"
        tensor { dtype: "float16" sizes: [2, 2] strides: [1, 2] blob: $1 } }
      outputs { tensor { dtype: "float16" sizes: [2, 2] strides: [2, 1] storage: 1
                         blob: $2 census { pos_inf: 1 max_abs: 9 } } }
    })",
      self, other, result));
  return finding;
}

const Run& SampleRun::Open() {
  run_ = OpenRun({folder()}).value();
  return run_;
}

std::string SampleRun::Text() {
  if (!has_summary_) Add(ParseSummary("finished: true coverage { ops: 9 }"));
  return TextReport(Open(), {.paths = {"nanhound-out"}});
}

}  // namespace nanhound
