#include "tests/proto/trace_testing.h"

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>

#include "absl/strings/str_cat.h"
#include "proto/base/status_macros.h"
#include "proto/io/trace_writer.h"

namespace nanhound {

testing::Matcher<absl::Status> FailsWith(const std::string& words) {
  return testing::ResultOf(
      [](const absl::Status& status) { return absl::StrCat(status.message()); },
      testing::HasSubstr(words));
}

std::string ReadFile(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

void WriteFile(const std::string& path, absl::string_view bytes) {
  // Some file systems flush a file that is cut to nothing and rewritten.
  std::filesystem::remove(path);
  EXPECT_TRUE(std::ofstream(path, std::ios::binary) << bytes) << path;
}

void WriteTrace(const std::string& path,
                const std::vector<std::string>& records) {
  const auto writer = TraceWriter::Create(path).value();
  for (const std::string& record : records) {
    EXPECT_EQ(writer->Write(Parse(record)), absl::OkStatus());
  }
}

void AppendFrame(std::string& file, absl::string_view payload,
                 FrameHeader header) {
  header.payload_bytes = payload.size();
  header.payload_checksum = PayloadChecksum(payload);
  absl::StrAppend(&file, EncodeFrameHeader(header, file.size()), payload);
}

absl::StatusOr<std::string> ReadBlob(const TraceReader& reader, uint64_t blob) {
  NANHOUND_ASSIGN_OR_RETURN(const uint64_t size, reader.BlobBytes(blob));
  std::string bytes(size, '\0');
  NANHOUND_RETURN_IF_ERROR(reader.ReadBlob(blob, absl::MakeSpan(bytes)));
  return bytes;
}

void FolderTest::SetUp() {
  folder_ = testing::TempDir() + "nanhound tëst XXXXXX";
  ASSERT_NE(mkdtemp(folder_.data()), nullptr);
}

void FolderTest::TearDown() { std::filesystem::remove_all(folder_); }

std::string FolderTest::Path(absl::string_view name) const {
  return absl::StrCat(folder_, "/", name);
}

absl::StatusOr<std::unique_ptr<TraceReader>> FolderTest::OpenBytes(
    absl::string_view bytes) const {
  WriteFile(Path("bytes.trace"), bytes);
  return TraceReader::Open(Path("bytes.trace"));
}

}  // namespace nanhound
