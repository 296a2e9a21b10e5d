#include "tools/cli/byte_size.h"

#include <cmath>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace nanhound {

absl::StatusOr<uint64_t> ParseByteSize(absl::string_view text) {
  const absl::string_view digits =
      text.substr(0, text.find_first_not_of("0123456789."));
  const std::string unit = absl::AsciiStrToLower(text.substr(digits.size()));
  double size = 0;
  if (absl::SimpleAtod(digits, &size)) {
    for (const std::string prefix : {"", "k", "m", "g", "t"}) {
      const bool matches = unit == prefix || unit == prefix + "b" ||
                           (!prefix.empty() && unit == prefix + "ib");
      if (matches && size < std::ldexp(1, 63)) {
        return static_cast<uint64_t>(size);
      }
      size *= 1024;
    }
  }
  return absl::InvalidArgumentError(
      absl::StrCat("'", text, "' is not a size such as 512M or 2GiB"));
}

}  // namespace nanhound
