#include "proto/io/trace_reader.h"

#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <string>
#include <vector>

#include "proto/io/record_codec.h"
#include "proto/io/trace_writer.h"
#include "tests/proto/trace_testing.h"

namespace nanhound {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;
using ::testing::SizeIs;

constexpr char kTensor[] = "the bytes of a tensor";

class TraceReaderTest : public FolderTest {
 protected:
  // A header, a blob, a finding and a summary, which end at `ends_`.
  std::string Sample() {
    const auto writer = TraceWriter::Create(Path()).value();
    const auto mark = [&](const absl::Status& status) {
      EXPECT_EQ(status, absl::OkStatus());
      ends_.push_back(std::filesystem::file_size(Path()));
    };
    mark(writer->Write(Parse("header { pid: 7 }")));
    mark(writer->WriteBlob(kTensor).status());
    mark(writer->Write(Parse("finding { id: 3 site { op: 'aten::mm' } }")));
    mark(writer->Write(Parse("summary { finished: true }")));
    return ReadFile(Path());
  }

  // Which of the sample's records `reader` has. None may be wrong.
  static std::vector<bool> Survivors(const TraceReader& reader) {
    const absl::StatusOr<std::string> blob = ReadBlob(reader, 1);
    EXPECT_EQ(blob.value_or(kTensor), kTensor);
    for (const pb::Finding& finding : reader.findings()) {
      EXPECT_EQ(finding.site().op(), "aten::mm");
    }
    return {reader.header().pid() == 7, blob.ok(),
            reader.findings().size() == 1, reader.summary().finished()};
  }

  static std::string Start() {
    std::string file = Preamble();
    AppendFrame(file, Parse("header { pid: 7 }").SerializeAsString());
    return file;
  }

  static void AppendFinding(std::string& file) {
    AppendFrame(file, Parse("finding { id: 1 }").SerializeAsString());
  }

  // The payload must be reported, quietly, and must not hide what follows it.
  void ExpectRefused(const std::string& payload, const std::string& words) {
    std::string file = Start();
    AppendFrame(file, payload);
    AppendFinding(file);
    testing::internal::CaptureStderr();
    const auto reader = OpenBytes(file).value();
    EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
    EXPECT_THAT(reader->problems(), ElementsAre(HasSubstr(words)));
    EXPECT_THAT(reader->findings(), SizeIs(1));
  }

  std::vector<size_t> ends_;
};

TEST_F(TraceReaderTest, NamesWhyAFileIsNoTrace) {
  EXPECT_THAT(TraceReader::Open(Path()).status(), FailsWith("No such file"));
  EXPECT_THAT(OpenBytes("").status(), FailsWith("is empty"));
  EXPECT_THAT(OpenBytes("PK").status(), FailsWith("not a nanhound trace"));
  EXPECT_THAT(OpenBytes(std::string(999, 'x')).status(),
              FailsWith("not a nanhound trace"));
  std::string newer = Sample();
  newer[kTraceMagic.size()] = 2;
  EXPECT_THAT(OpenBytes(newer).status(), FailsWith("newer format version 2"));
}

TEST_F(TraceReaderTest, RefusesPipesFoldersAndDevices) {
  ASSERT_EQ(mkfifo(Path().c_str(), 0600), 0);
  EXPECT_THAT(TraceReader::Open(Path()).status(), FailsWith("not a regular"));
  EXPECT_THAT(TraceReader::Open(folder_).status(), FailsWith("is a folder"));
  EXPECT_THAT(TraceReader::Open("/dev/zero").status(),
              FailsWith("not a regular"));
}

TEST_F(TraceReaderTest, KeepsEveryCompleteRecordWhenTruncatedAtAnyByte) {
  const std::string whole = Sample();
  for (size_t size = 1; size <= whole.size(); ++size) {
    SCOPED_TRACE(size);
    const auto reader = OpenBytes(whole.substr(0, size));
    if (size < kPreambleBytes) {
      EXPECT_THAT(reader.status(), FailsWith("truncated"));
      continue;
    }
    ASSERT_EQ(reader.status(), absl::OkStatus());
    EXPECT_THAT(Survivors(**reader),
                ElementsAre(size >= ends_[0], size >= ends_[1],
                            size >= ends_[2], size >= ends_[3]));
    EXPECT_EQ((*reader)->problems().empty(),
              std::count(ends_.begin(), ends_.end(), size) == 1);
  }
}

TEST_F(TraceReaderTest, LosesOnlyTheRecordWithAFlippedByte) {
  const std::string whole = Sample();
  for (size_t at = 0; at < whole.size(); ++at) {
    SCOPED_TRACE(at);
    std::string damaged = whole;
    damaged[at] ^= 1 << at % 8;
    const auto reader = OpenBytes(damaged);
    ASSERT_EQ(reader.ok(), at >= kPreambleBytes);
    if (!reader.ok()) continue;
    const size_t hit =
        std::upper_bound(ends_.begin(), ends_.end(), at) - ends_.begin();
    EXPECT_THAT(Survivors(**reader),
                ElementsAre(hit != 0, hit != 1, hit != 2, hit != 3));
    const bool is_read_on_demand =
        hit == 1 && at >= ends_[0] + kFrameHeaderBytes;
    EXPECT_EQ((*reader)->problems().empty(), is_read_on_demand);
  }
}

TEST_F(TraceReaderTest, ResynchronisesAfterGarbageOfAnyLength) {
  for (size_t length = 3900; length < 4200; ++length) {
    std::string file = Start() + std::string(length, kSyncMarker[0]);
    AppendFinding(file);
    const auto reader = OpenBytes(file).value();
    ASSERT_THAT(reader->findings(), SizeIs(1)) << length;
    ASSERT_THAT(reader->problems(), ElementsAre(HasSubstr("is corrupt")));
  }
}

TEST_F(TraceReaderTest, IsNotFooledByATraceInsideATensor) {
  std::string file = Start();
  const size_t chunk = file.size();
  const std::string inner = Sample();
  AppendFrame(file, inner, {.blob = 1});
  file[chunk] = 0;
  const auto reader = OpenBytes(file).value();
  EXPECT_THAT(reader->findings(), IsEmpty());
  EXPECT_FALSE(reader->summary().finished());
}

TEST_F(TraceReaderTest, ListsOnlyTheFirstProblemsOfMany) {
  std::string file = Start();
  for (int i = 0; i < 1000; ++i) AppendFrame(file, "\xff");
  const auto reader = OpenBytes(file).value();
  ASSERT_THAT(reader->problems(), SizeIs(11));
  EXPECT_THAT(reader->problems().back(), HasSubstr("990 more problems"));
}

TEST_F(TraceReaderTest, RefusesMalformedRecords) {
  ExpectRefused("\x1a\x7f", "malformed");
  ExpectRefused("\x1a\xff\xff\xff\xff\x07", "malformed");
  ExpectRefused("\x7b\x7c", "malformed");
  ExpectRefused(std::string(3, '\0'), "malformed");
  ExpectRefused("\x1a\x03\x3a\x01\xff", "not UTF-8");
  ExpectRefused(Parse("header {}").SerializeAsString(), "second header");
  ExpectRefused(Parse("chunk {}").SerializeAsString(), "no blob");
}

TEST_F(TraceReaderTest, RefusesRecordsOverALimit) {
  ExpectRefused(std::string(kMaxRecordBytes + 1, 'x'), "67108864 bytes");

  pb::Record deep;
  pb::Argument* argument =
      deep.mutable_finding()->mutable_slice()->add_ops()->add_arguments();
  for (int i = 0; i < 30; ++i) argument = argument->mutable_list()->add_items();
  ExpectRefused(deep.SerializeAsString(), "64 levels of nesting");

  std::string empty_findings;
  for (int i = 0; i <= kMaxRecordParts; ++i) empty_findings.append("\x1a", 2);
  ExpectRefused(empty_findings, "messages and strings");
}

TEST_F(TraceReaderTest, PassesOverRecordsOfALaterSchema) {
  std::string file = Start();
  AppendFrame(file, "\x7a\x02\xff\xff");
  AppendFinding(file);
  const auto reader = OpenBytes(file).value();
  EXPECT_THAT(reader->problems(), IsEmpty());
  EXPECT_THAT(reader->findings(), SizeIs(1));
}

TEST_F(TraceReaderTest, RefusesBlobsWhoseChunksDoNotAddUp) {
  std::string file = Start();
  const auto chunk = [&](uint64_t blob, uint64_t offset, uint64_t total) {
    AppendFrame(file, "data", {0, 4, blob, offset, total});
  };
  chunk(1, 0, 1ULL << 60);
  chunk(2, 0, 8);
  chunk(2, 0, 8);
  chunk(3, 4, 8);
  chunk(3, 0, 8);
  chunk(4, 0, 8);
  chunk(4, 4, 9);
  chunk(5, 0, 2);
  AppendFrame(file, "data", {0, 999, 6, 0, 999});
  const auto reader = OpenBytes(file).value();
  for (uint64_t blob = 0; blob <= 7; ++blob) {
    EXPECT_THAT(reader->BlobBytes(blob).status(), FailsWith("missing")) << blob;
  }
}

TEST_F(TraceReaderTest, RefusesABufferOfTheWrongSize) {
  const auto reader = OpenBytes(Sample()).value();
  char small[4];
  EXPECT_THAT(reader->ReadBlob(1, absl::MakeSpan(small)), FailsWith("not 4"));
}

TEST_F(TraceReaderTest, NoticesAFileThatShrinksWhileOpen) {
  Sample();
  const auto reader = TraceReader::Open(Path()).value();
  std::filesystem::resize_file(Path(), ends_[1] - 1);
  EXPECT_THAT(ReadBlob(*reader, 1).status(), FailsWith("shrank"));
}

TEST_F(TraceReaderTest, KeepsControlCharactersOutOfItsMessages) {
  EXPECT_THAT(TraceReader::Open(Path("\x1b[2J")).status(),
              Not(FailsWith("\x1b")));
}

}  // namespace
}  // namespace nanhound
