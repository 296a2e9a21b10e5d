#ifndef NANHOUND_TESTS_REPLAY_RECORDER_H_
#define NANHOUND_TESTS_REPLAY_RECORDER_H_

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/io/trace_writer.h"
#include "proto/trace.pb.h"
#include "replay/bisect.h"
#include "replay/cause.h"
#include "tracer/ops/op_info.h"

namespace nanhound::replay {

at::Tensor Values(const std::vector<double>& values, c10::ScalarType dtype);
inline at::Tensor Half(const std::vector<double>& values) {
  return Values(values, at::kHalf);
}

// A Python number, as a tensor argument holds it.
at::Tensor Wrapped(double value);

// Runs ops, and records them in a trace of its own as the tracer would. Op N,
// counted from 0, is at line N + 1 of model.py.
class Recorder {
 public:
  using Keywords = std::map<std::string, c10::IValue>;

  Recorder();
  ~Recorder();

  // `name` is as in "aten::mul.Tensor". Gives the first tensor that the op
  // wrote; none if it raised.
  at::Tensor Op(const std::string& name, const Stack& arguments,
                const Keywords& keywords = {});
  // The same, for the origin. Later ops are on the chain.
  at::Tensor Origin(pb::Kind kind, const std::string& name,
                    const Stack& arguments, const Keywords& keywords = {});

  pb::Finding& finding() { return finding_; }
  pb::Slice& slice() { return *finding_.mutable_slice(); }
  pb::Op& op(int index) { return *slice().mutable_ops(index); }
  const std::filesystem::path& folder() const { return folder_; }

  // Makes the slice claim that it ran on a GPU.
  void PretendGpu();

  // Ends the trace, with the last op's first output as the sink, and gives its
  // path. The methods below call it.
  std::string Save();
  absl::StatusOr<Diagnosis> TryDiagnose(
      const std::vector<std::string>& what_ifs = {});
  // These fail the test on an error.
  Diagnosis Diagnose(const std::vector<std::string>& what_ifs = {});
  pb::Bisection Bisect(const pb::Fix& from = {}, bool margin = false);
  // Whether promoting exactly the ops at these lines cures the slice.
  bool Cures(const std::vector<int>& lines);

 private:
  pb::Tensor Describe(const at::Tensor& tensor);
  void FillTensors(const c10::IValue& value, pb::Argument* argument,
                   pb::Op* op);
  void AddOutput(const at::Tensor& tensor, size_t index, bool in_place,
                 pb::Op* op);
  absl::Status Open();

  std::filesystem::path folder_;
  std::unique_ptr<TraceWriter> writer_;
  pb::Finding finding_;
  bool on_chain_ = false;
  std::vector<c10::Storage> storages_;
  std::set<uint32_t> computed_;
  std::unique_ptr<TraceReader> reader_;
  std::unique_ptr<Replayer> replayer_;
};

// 0: x * 2. 1, the origin: its square, which is 90000 in one place. 2: / 1000.
// 3: the sum.
void RecordOverflow(Recorder& recorder);

// 0: high - low, which is 0 in one place. 1: + 1e-8. 2: an unrelated product.
// 3, the origin: 0 / 0. 4: the sum.
void RecordLostEpsilon(Recorder& recorder);

}  // namespace nanhound::replay

#endif  // NANHOUND_TESTS_REPLAY_RECORDER_H_
