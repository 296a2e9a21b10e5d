// Fuzzes the trace reader and the merging of findings. Mutations cannot keep a
// checksum right, so the input is a script from which files are built.

#include <fuzzer/FuzzedDataProvider.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "google/protobuf/stubs/logging.h"
#include "proto/base/file.h"
#include "proto/io/framing.h"
#include "proto/io/trace_reader.h"
#include "proto/run/merge.h"

namespace nanhound {
namespace {

constexpr uint64_t kMaxBlob = 3;

void Require(bool condition) {
  if (!condition) std::abort();
}

uint64_t SmallOrAny(FuzzedDataProvider& input) {
  return input.ConsumeBool() ? input.ConsumeIntegral<uint64_t>()
                             : input.ConsumeIntegral<uint8_t>();
}

std::string BuildFile(FuzzedDataProvider& input) {
  enum Step {
    kRecord,
    kChunk,
    kRawBytes,
    kWrongLength,
    kEnd,
    kMaxValue = kEnd
  };
  std::string file = input.ConsumeIntegral<uint8_t>() == 0xFF ? "" : Preamble();
  while (input.remaining_bytes() > 0) {
    const Step step = input.ConsumeEnum<Step>();
    if (step == kEnd) break;
    const std::string payload = input.ConsumeRandomLengthString();
    FrameHeader header = {
        .payload_bytes = static_cast<uint32_t>(payload.size()),
        .payload_checksum = PayloadChecksum(payload)};
    if (step == kWrongLength) header.payload_bytes = SmallOrAny(input);
    if (step == kChunk) {
      header.blob = input.ConsumeIntegralInRange<uint64_t>(1, kMaxBlob);
      header.data_bytes = SmallOrAny(input);
      header.blob_offset = SmallOrAny(input);
      header.blob_bytes = SmallOrAny(input);
    }
    if (step != kRawBytes) file += EncodeFrameHeader(header, file.size());
    file += payload;
  }
  return file;
}

std::unique_ptr<TraceReader> Read(const std::string& file) {
  const int fd = memfd_create("trace", MFD_CLOEXEC);
  Require(WriteAt(fd, 0, file).ok());
  auto reader = TraceReader::Open(absl::StrCat("/proc/self/fd/", fd));
  close(fd);
  Require(reader.ok() == CheckPreamble(file).ok());
  if (!reader.ok()) return nullptr;
  for (uint64_t blob = 1; blob <= kMaxBlob; ++blob) {
    const absl::StatusOr<uint64_t> size = (*reader)->BlobBytes(blob);
    if (!size.ok()) continue;
    Require(*size <= file.size());
    std::vector<char> bytes(*size);
    (*reader)->ReadBlob(blob, absl::MakeSpan(bytes)).IgnoreError();
  }
  return *std::move(reader);
}

}  // namespace
}  // namespace nanhound

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  // No input may make protobuf log.
  google::protobuf::SetLogHandler([](google::protobuf::LogLevel, const char*,
                                     int,
                                     const std::string&) { std::abort(); });
  FuzzedDataProvider input(data, size);
  std::vector<std::unique_ptr<nanhound::TraceReader>> traces;
  for (int i = 0; i < 3 && input.remaining_bytes() > 0; ++i) {
    if (auto trace = nanhound::Read(nanhound::BuildFile(input))) {
      traces.push_back(std::move(trace));
    }
  }
  for (const nanhound::RunFinding& found : nanhound::MergeFindings(traces)) {
    nanhound::Require(found.finding.severity() != nanhound::pb::SENT);
  }
  return 0;
}
