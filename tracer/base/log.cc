#include "tracer/base/log.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <string>

#include "absl/strings/str_cat.h"

namespace nanhound {

void Tell(absl::string_view message) {
  // If stderr was closed, descriptor 2 may be a file of the program's. Python
  // opens those close-on-exec, which a real stderr never is.
  if (fcntl(STDERR_FILENO, F_GETFD) != 0) return;
  // Writing to a pipe that nobody reads would raise SIGPIPE.
  pollfd stream{STDERR_FILENO, POLLOUT};
  if (poll(&stream, 1, 0) < 0 || (stream.revents & POLLERR) != 0) return;
  const std::string line = absl::StrCat(message, "\n");
  [[maybe_unused]] const ssize_t written =
      write(STDERR_FILENO, line.data(), line.size());
}

}  // namespace nanhound
