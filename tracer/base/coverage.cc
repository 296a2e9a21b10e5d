#include "tracer/base/coverage.h"

#include <poll.h>
#include <unistd.h>

#include <string_view>

#include "absl/strings/str_cat.h"
#include "proto/base/text.h"

namespace nanhound {
namespace {

constexpr size_t kMaxGaps = 64;

}  // namespace

void Coverage::Miss(absl::string_view what, absl::string_view remedy,
                    uint64_t count) {
  auto found = gaps_.find(std::string_view(what.data(), what.size()));
  if (found == gaps_.end()) {
    const std::string name =
        ValidUtf8(gaps_.size() < kMaxGaps ? what : "others");
    found = gaps_.try_emplace(name).first;
    found->second.set_what(name);
    found->second.set_remedy(ValidUtf8(remedy));
  }
  found->second.set_count(found->second.count() + count);
}

void Coverage::Fault(absl::string_view what, absl::string_view cause) {
  cause = cause.substr(0, cause.find('\n'));
  Miss(what, cause);
  if (warned_) return;
  warned_ = true;
  Tell(absl::StrCat("nanhound: warning: ", what, " (", Printable(cause),
                    "). The program carries on."));
}

pb::Coverage Coverage::ToProto() const {
  pb::Coverage coverage;
  for (const auto& [what, gap] : gaps_) *coverage.add_unchecked() = gap;
  coverage.set_written_bytes(written_bytes);
  coverage.set_scanned_bytes(scanned_bytes);
  coverage.set_copied_bytes(copied_bytes);
  coverage.set_peak_window_bytes(peak_window_bytes);
  return coverage;
}

void Tell(absl::string_view message) {
  pollfd stream{STDERR_FILENO, POLLOUT};
  if (poll(&stream, 1, 0) < 0 || (stream.revents & POLLERR) != 0) return;
  const std::string line = absl::StrCat(message, "\n");
  [[maybe_unused]] const ssize_t written =
      write(STDERR_FILENO, line.data(), line.size());
}

}  // namespace nanhound
