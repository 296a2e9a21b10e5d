#include "proto/io/trace_writer.h"

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <bit>
#include <csignal>
#include <filesystem>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "proto/io/record_codec.h"
#include "tests/proto/trace_testing.h"

namespace nanhound {
namespace {

namespace fs = std::filesystem;
using ::testing::IsEmpty;
using ::testing::SizeIs;
using TraceWriterTest = FolderTest;

std::string RandomBytes(size_t count, std::mt19937_64& random) {
  std::string bytes(count, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  return bytes;
}

void FillArgument(pb::Argument& argument, int depth, std::mt19937_64& random) {
  argument.set_name(absl::StrCat("größe", random()));
  switch (random() % (depth < 5 ? 4 : 3)) {
    case 0:
      return argument.set_integer(random());
    case 1:
      return argument.set_real(std::bit_cast<double>(random()));
    case 2:
      return argument.mutable_tensor()->add_sizes(random());
    default:
      for (int i = random() % 4; i > 0; --i) {
        FillArgument(*argument.mutable_list()->add_items(), depth + 1, random);
      }
  }
}

pb::Record RandomFinding(std::mt19937_64& random) {
  pb::Record record;
  record.mutable_finding()->set_id(random());
  for (int i = random() % 30; i > 0; --i) {
    pb::Op& op = *record.mutable_finding()->mutable_slice()->add_ops();
    op.set_generator_state(RandomBytes(random() % 99, random));
    FillArgument(*op.add_arguments(), 0, random);
  }
  return record;
}

class FileSizeLimit {
 public:
  explicit FileSizeLimit(rlim_t bytes) {
    getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit limit = {bytes, before_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &limit);
  }
  ~FileSizeLimit() { setrlimit(RLIMIT_FSIZE, &before_); }

 private:
  rlimit before_ = {};
};

TEST_F(TraceWriterTest, RoundTripsRandomRecordsAndBlobs) {
  for (int seed = 0; seed < 50; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    const std::string path = Path(absl::StrCat(seed));
    const auto writer = TraceWriter::Create(path).value();
    ASSERT_TRUE(writer->Write(Parse("header {}")).ok());
    std::vector<std::string> findings;
    std::vector<std::pair<uint64_t, std::string>> blobs;
    for (int i = 0; i < 20; ++i) {
      if (random() % 2 == 0) {
        const pb::Record record = RandomFinding(random);
        ASSERT_TRUE(writer->Write(record).ok());
        findings.push_back(record.finding().SerializeAsString());
      } else {
        const std::string bytes = RandomBytes(random() % 20'000, random);
        blobs.emplace_back(writer->WriteBlob(bytes).value(), bytes);
      }
    }
    const auto reader = TraceReader::Open(path).value();
    EXPECT_THAT(reader->problems(), IsEmpty());
    ASSERT_THAT(reader->findings(), SizeIs(findings.size()));
    for (size_t i = 0; i < findings.size(); ++i) {
      EXPECT_EQ(reader->findings()[i].SerializeAsString(), findings[i]);
    }
    for (const auto& [id, bytes] : blobs) {
      EXPECT_TRUE(ReadBlob(*reader, id).value() == bytes);
    }
  }
}

TEST_F(TraceWriterTest, RoundTripsBlobsAroundTheChunkSize) {
  std::mt19937_64 random(1);
  const std::string bytes = RandomBytes(kChunkBytes + 1, random);
  const auto writer = TraceWriter::Create(Path()).value();
  for (const size_t size :
       {size_t{0}, size_t{1}, kChunkBytes, kChunkBytes + 1}) {
    const uint64_t id = writer->WriteBlob(bytes.substr(0, size)).value();
    EXPECT_NE(id, 0);
    EXPECT_TRUE(ReadBlob(*TraceReader::Open(Path()).value(), id).value() ==
                bytes.substr(0, size));
  }
}

TEST_F(TraceWriterTest, RoundTripsAHugeBlob) {
  std::string bytes((size_t{1} << 31) + 5, '\0');
  bytes.back() = 'z';
  const uint64_t id =
      TraceWriter::Create(Path()).value()->WriteBlob(bytes).value();
  bytes.front() = bytes.back() = '?';
  const auto reader = TraceReader::Open(Path()).value();
  ASSERT_EQ(reader->ReadBlob(id, absl::MakeSpan(bytes)), absl::OkStatus());
  EXPECT_EQ(bytes.front(), '\0');
  EXPECT_EQ(bytes.back(), 'z');
}

TEST_F(TraceWriterTest, WritesAChunkAsAnOrdinaryRecord) {
  ASSERT_TRUE(TraceWriter::Create(Path()).value()->WriteBlob("abc").ok());
  EXPECT_EQ(
      ReadFile(Path()).substr(kPreambleBytes + kFrameHeaderBytes),
      Parse("chunk { blob: 1 blob_bytes: 3 data: 'abc' }").SerializeAsString());
}

TEST_F(TraceWriterTest, MakesANewFileForItsOwnerOnly) {
  ASSERT_TRUE(TraceWriter::Create(Path()).ok());
  EXPECT_EQ(fs::status(Path()).permissions(),
            fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_THAT(TraceWriter::Create(Path()).status(), FailsWith("exists"));
  EXPECT_THAT(TraceWriter::Create(Path("no/a")).status(), FailsWith("No such"));
}

TEST_F(TraceWriterTest, RollsBackAFailedWriteWithoutASignal) {
  const auto writer = TraceWriter::Create(Path()).value();
  ASSERT_TRUE(writer->Write(Parse("header {}")).ok());
  const std::string before = ReadFile(Path());
  pb::Record large;
  large.mutable_finding()->add_notes(std::string(kChunkBytes + 999, 'x'));
  {
    const FileSizeLimit limit(kChunkBytes + 500);
    EXPECT_THAT(writer->WriteBlob(large.finding().notes(0)).status(),
                FailsWith("size limit"));
    EXPECT_THAT(writer->Write(large), FailsWith("size limit"));
    EXPECT_TRUE(ReadFile(Path()) == before);
    EXPECT_TRUE(writer->Write(Parse("summary { finished: true }")).ok());
  }
  const auto reader = TraceReader::Open(Path()).value();
  EXPECT_THAT(reader->problems(), IsEmpty());
  EXPECT_TRUE(reader->summary().finished());
}

TEST_F(TraceWriterTest, LeavesNoFileIfItCannotStartOne) {
  const bool created = [&] {
    const FileSizeLimit limit(0);
    return TraceWriter::Create(Path()).ok();
  }();
  EXPECT_FALSE(created);
  EXPECT_FALSE(fs::exists(Path()));
}

TEST_F(TraceWriterTest, RefusesARecordThatCouldNotBeRead) {
  const auto writer = TraceWriter::Create(Path()).value();
  pb::Record record;
  record.mutable_finding()->add_notes(std::string(kMaxRecordBytes, 'x'));
  EXPECT_THAT(writer->Write(record), FailsWith("over the limit"));
  EXPECT_THAT(writer->Write(Parse("chunk {}")), FailsWith("WriteBlob"));
  EXPECT_EQ(ReadFile(Path()), Preamble());
}

TEST_F(TraceWriterTest, QuietlyRepairsTextThatIsNotUtf8) {
  pb::Record record;
  pb::Finding& finding = *record.mutable_finding();
  finding.add_stack()->set_text("caf\xe9");
  finding.add_notes("\xff");
  (*finding.mutable_environment()->mutable_packages())["\xff"] = "1\xff";
  testing::internal::CaptureStderr();
  EXPECT_TRUE(TraceWriter::Create(Path()).value()->Write(record).ok());
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
  const pb::Finding read = TraceReader::Open(Path()).value()->findings().at(0);
  EXPECT_EQ(read.stack(0).text(), "caf\uFFFD");
  EXPECT_EQ(read.notes(0), "\uFFFD");
  EXPECT_EQ(read.environment().packages().at("\uFFFD"), "1\uFFFD");
}

// Writes a byte to `progress` after each blob and its finding.
[[noreturn]] void WriteUntilKilled(const std::string& path,
                                   const std::string& blob, int progress) {
  const auto writer = TraceWriter::Create(path).value();
  const pb::Record finding = Parse("finding {}");
  for (int i = 0; i < 200; ++i) {
    if (!writer->WriteBlob(blob).ok() || !writer->Write(finding).ok() ||
        write(progress, "", 1) != 1) {
      _exit(1);
    }
  }
  while (true) pause();
}

TEST_F(TraceWriterTest, KeepsEveryCompleteRecordAfterSigkill) {
  const std::string blob(300'000, 'x');
  for (size_t written = 1; written <= 10; ++written) {
    const std::string path = Path(absl::StrCat(written));
    int progress[2];
    ASSERT_EQ(pipe(progress), 0);
    const pid_t child = fork();
    ASSERT_GE(child, 0);
    if (child == 0) WriteUntilKilled(path, blob, progress[1]);
    close(progress[1]);
    char byte = 0;
    for (size_t i = 0; i < written; ++i)
      EXPECT_EQ(read(progress[0], &byte, 1), 1);
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
    close(progress[0]);

    const auto reader = TraceReader::Open(path).value();
    EXPECT_FALSE(reader->summary().finished());
    EXPECT_GE(reader->findings().size(), written);
    for (size_t id = 1; id <= reader->findings().size(); ++id) {
      EXPECT_TRUE(ReadBlob(*reader, id).value() == blob);
    }
  }
}

}  // namespace
}  // namespace nanhound
