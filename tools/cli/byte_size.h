#ifndef NANHOUND_TOOLS_CLI_BYTE_SIZE_H_
#define NANHOUND_TOOLS_CLI_BYTE_SIZE_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace nanhound {

// Reads "4096", "512M", "1.5GB" or "2GiB". Every unit is a power of 1024.
absl::StatusOr<uint64_t> ParseByteSize(absl::string_view text);

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_BYTE_SIZE_H_
