#ifndef NANHOUND_TESTS_PROTO_TRACE_TESTING_H_
#define NANHOUND_TESTS_PROTO_TRACE_TESTING_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "gmock/gmock.h"
#include "google/protobuf/text_format.h"
#include "gtest/gtest.h"
#include "proto/io/framing.h"
#include "proto/io/trace_reader.h"
#include "proto/trace.pb.h"

namespace nanhound {

// From protobuf's text format.
template <typename Message = pb::Record>
Message Parse(const std::string& text) {
  Message message;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &message))
      << text;
  return message;
}

// Matches an error whose message holds `words`.
testing::Matcher<absl::Status> FailsWith(const std::string& words);

std::string ReadFile(const std::string& path);
void WriteFile(const std::string& path, absl::string_view bytes);

// Each record is in text format.
void WriteTrace(const std::string& path,
                const std::vector<std::string>& records);

// Appends a frame with valid checksums, whatever its payload.
void AppendFrame(std::string& file, absl::string_view payload,
                 FrameHeader header = {});

absl::StatusOr<std::string> ReadBlob(const TraceReader& reader, uint64_t blob);

// Gives each test a folder, with a space and a non-ASCII letter in its name.
class FolderTest : public testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;

  std::string Path(absl::string_view name = "a.trace") const;

  absl::StatusOr<std::unique_ptr<TraceReader>> OpenBytes(
      absl::string_view bytes) const;

  std::string folder_;
};

}  // namespace nanhound

#endif  // NANHOUND_TESTS_PROTO_TRACE_TESTING_H_
