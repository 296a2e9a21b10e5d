#include "tools/cli/tensors/safetensors.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"
#include "proto/base/file.h"
#include "proto/base/status_macros.h"
#include "proto/dtype.h"
#include "proto/print/json.h"
#include "tools/cli/tensors/tensor_values.h"

namespace nanhound {
namespace {

constexpr char kMetadata[] = "__metadata__";

// Null if old releases of safetensors have no such dtype.
const char* FormatDtype(absl::string_view dtype) {
  constexpr std::pair<absl::string_view, const char*> kNames[] = {
      {"bool", "BOOL"},
      {"uint8", "U8"},
      {"int8", "I8"},
      {"int16", "I16"},
      {"int32", "I32"},
      {"int64", "I64"},
      {"float8_e5m2", "F8_E5M2"},
      {"float8_e4m3fn", "F8_E4M3"},
      {"float16", "F16"},
      {"bfloat16", "BF16"},
      {"float32", "F32"},
      {"float64", "F64"}};
  for (const auto& [ours, theirs] : kNames) {
    if (ours == dtype) return theirs;
  }
  return nullptr;
}

int ElementBytes(const SavedTensor& saved) {
  const Dtype* dtype = FindDtype(saved.tensor.dtype());
  return dtype == nullptr ? 0 : dtype->bytes;
}

absl::Status About(const SavedTensor& saved, const absl::Status& status) {
  return {status.code(),
          absl::StrCat("cannot export ", saved.name, ": ", status.message())};
}

// The header's length, then the header.
absl::StatusOr<std::string> Header(const TraceReader& trace,
                                   const std::vector<SavedTensor>& tensors) {
  std::map<std::string, Json> entries = {{kMetadata, nullptr}};
  Json::object_t metadata;
  uint64_t offset = 0;
  for (const SavedTensor& saved : tensors) {
    const absl::StatusOr<uint64_t> bytes = StoredBytes(trace, saved.tensor);
    if (!bytes.ok()) return About(saved, bytes.status());
    std::vector<int64_t> shape = StoredSizes(saved.tensor);
    const char* dtype = FormatDtype(saved.tensor.dtype());
    if (dtype == nullptr) shape.push_back(ElementBytes(saved));
    Json entry = Json::object();
    entry["dtype"] = dtype == nullptr ? "U8" : dtype;
    entry["shape"] = shape;
    entry["data_offsets"] = Json::array({offset, offset + *bytes});
    offset += *bytes;
    if (!entries.emplace(saved.name, entry).second) {
      return About(saved, absl::DataLossError("its name is taken"));
    }
    Json view = MessageJson(saved.tensor);
    view.erase("blob");
    metadata.emplace_back(saved.name, Dump(view));
  }
  entries[kMetadata] = std::move(metadata);

  std::string header = Dump(Json::object_t(entries.begin(), entries.end()));
  header.back() = ' ';
  header.resize((header.size() + 7) / 8 * 8, ' ');
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) +
         header;
}

absl::Status Write(const TraceReader& trace,
                   const std::vector<SavedTensor>& tensors,
                   const std::filesystem::path& path) {
  NANHOUND_ASSIGN_OR_RETURN(const std::string header, Header(trace, tensors));
  NANHOUND_ASSIGN_OR_RETURN(PrivateFile file, PrivateFile::Create(path));
  NANHOUND_RETURN_IF_ERROR(file.Append(header));
  for (const SavedTensor& saved : tensors) {
    const auto values = TensorValues::Read(trace, saved.tensor);
    if (!values.ok()) return About(saved, values.status());
    NANHOUND_RETURN_IF_ERROR(file.Append(values->bytes()));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status WriteSafetensors(const TraceReader& trace,
                              std::vector<SavedTensor> tensors,
                              const std::filesystem::path& path) {
  // The format allows no padding, and this order keeps every tensor aligned.
  std::stable_sort(tensors.begin(), tensors.end(),
                   [](const SavedTensor& a, const SavedTensor& b) {
                     return ElementBytes(a) > ElementBytes(b);
                   });
  absl::Status status = Write(trace, tensors, path);
  if (std::error_code ignored; !status.ok()) {
    std::filesystem::remove(path, ignored);
  }
  return status;
}

}  // namespace nanhound
