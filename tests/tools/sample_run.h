#ifndef NANHOUND_TESTS_TOOLS_SAMPLE_RUN_H_
#define NANHOUND_TESTS_TOOLS_SAMPLE_RUN_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "proto/base/file.h"
#include "proto/io/trace_writer.h"
#include "proto/run/run.h"
#include "proto/trace.pb.h"

namespace nanhound {

// Both take protobuf's text format.
pb::Finding ParseFinding(const std::string& text);
pb::Summary ParseSummary(const std::string& text);

// An fp16 overflow in a Llama's MLP that reaches the loss. It has no slice.
pb::Finding LlamaOverflow();

// One trace in a temporary folder.
class SampleRun {
 public:
  explicit SampleRun(int rank = 0, int world_size = 1);

  const std::filesystem::path& folder() const { return scratch_->path(); }

  template <typename Element>
  uint64_t AddBlob(const std::vector<Element>& elements) {
    return writer_
        ->WriteBlob({reinterpret_cast<const char*>(elements.data()),
                     elements.size() * sizeof(Element)})
        .value();
  }
  void Add(const pb::Finding& finding);
  void Add(const pb::Summary& summary);

  // `finding`, with a slice whose one op is x * x.T, where x is
  // [[300, 2], [1, 3]] in float16.
  pb::Finding WithSavedMul(pb::Finding finding);

  // Valid until the next call.
  const Run& Open();

  // The text report. A trace with no summary yet gets a finished one.
  std::string Text();

 private:
  std::unique_ptr<ScratchFolder> scratch_;
  std::unique_ptr<TraceWriter> writer_;
  bool has_summary_ = false;
  Run run_;
};

}  // namespace nanhound

#endif  // NANHOUND_TESTS_TOOLS_SAMPLE_RUN_H_
