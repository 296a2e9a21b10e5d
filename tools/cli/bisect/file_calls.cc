#include "tools/cli/bisect/file_calls.h"

#include <fcntl.h>
#include <linux/seccomp.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstdio>
#include <string>
#include <system_error>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

#ifndef SECCOMP_IOCTL_NOTIF_ADDFD
#error "Building nanhound needs the headers of Linux 5.9 or later."
#endif

namespace nanhound {
namespace {

namespace fs = std::filesystem;

enum class FileOp {
  kOpen,
  kTruncate,
  kCreate,
  kLink,
  kRemove,
  kRename,
  kStat,
  kStatx,
  kAccess,
};

constexpr int kNoArgument = -1;

// Where a call has its arguments. If `at` is set, a folder's descriptor comes
// just before each path.
struct CallForm {
  int number;
  FileOp op;
  bool at;
  int path;
  int flags = kNoArgument;
  int implied_flags = 0;
};

constexpr CallForm kCallForms[] = {
    {SYS_openat, FileOp::kOpen, true, 1, 2},
    {SYS_truncate, FileOp::kTruncate, false, 0},
    {SYS_mkdirat, FileOp::kCreate, true, 1},
    {SYS_symlinkat, FileOp::kCreate, true, 2},
    {SYS_linkat, FileOp::kLink, true, 1, 4},
    {SYS_unlinkat, FileOp::kRemove, true, 1, 2},
    {SYS_renameat, FileOp::kRename, true, 1},
    {SYS_renameat2, FileOp::kRename, true, 1, 4},
    {SYS_newfstatat, FileOp::kStat, true, 1, 3},
    {SYS_statx, FileOp::kStatx, true, 1, 2},
    {SYS_faccessat, FileOp::kAccess, true, 1},
    {SYS_faccessat2, FileOp::kAccess, true, 1, 3},
#ifdef __x86_64__
    {SYS_open, FileOp::kOpen, false, 0, 1},
    {SYS_creat, FileOp::kOpen, false, 0, kNoArgument,
     O_CREAT | O_WRONLY | O_TRUNC},
    {SYS_mkdir, FileOp::kCreate, false, 0},
    {SYS_symlink, FileOp::kCreate, false, 1},
    {SYS_link, FileOp::kLink, false, 0},
    {SYS_unlink, FileOp::kRemove, false, 0},
    {SYS_rmdir, FileOp::kRemove, false, 0, kNoArgument, AT_REMOVEDIR},
    {SYS_rename, FileOp::kRename, false, 0},
    {SYS_stat, FileOp::kStat, false, 0},
    {SYS_lstat, FileOp::kStat, false, 0, kNoArgument, AT_SYMLINK_NOFOLLOW},
    {SYS_access, FileOp::kAccess, false, 0},
#endif
};

// One call, held by the kernel. Private methods throw std::system_error.
class HeldCall {
 public:
  HeldCall(int listener, const seccomp_notif& call, TrialFiles& files)
      : listener_(listener),
        call_(call),
        files_(files),
        form_(*absl::c_find_if(
            kCallForms,
            [&](const CallForm& form) { return form.number == call.data.nr; })),
        flags_(form_.flags == kNoArgument ? form_.implied_flags
                                          : Integer(form_.flags)) {}

  seccomp_notif_resp Answer() {
    seccomp_notif_resp response = {.id = call_.id};
    try {
      const FileAnswer answer =
          OnlyReads() && !files_.differs() ? FileAnswer{} : Decide();
      if (answer.result) {
        response.error = -*answer.result;
      } else if (answer.copy.empty()) {
        response.flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE;
      } else {
        response.val = RunOn(answer.copy);
      }
    } catch (const std::system_error& error) {
      if (OnlyReads()) {
        response.flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE;
      } else {
        response.error = -error.code().value();
      }
    }
    return response;
  }

 private:
  static int64_t Checked(int64_t result) {
    if (result < 0) throw std::system_error(errno, std::generic_category());
    return result;
  }

  int Integer(int argument) const {
    return static_cast<int>(call_.data.args[argument]);
  }

  iovec Remote(int argument, size_t bytes) const {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): an address of the caller's.
    return {reinterpret_cast<void*>(call_.data.args[argument]), bytes};
  }

  bool OnlyReads() const {
    return form_.op == FileOp::kStat || form_.op == FileOp::kStatx ||
           form_.op == FileOp::kAccess ||
           (form_.op == FileOp::kOpen &&
            (flags_ & (O_ACCMODE | O_CREAT | O_TRUNC)) == 0);
  }

  // The path in `argument`, as TrialFiles takes it. One that names a descriptor
  // of the caller's means nothing in this process, and comes out as /proc.
  fs::path PathAt(int argument, bool follow) const {
    std::string text(PATH_MAX, '\0');
    const iovec local = {text.data(), text.size() - 1};
    const iovec remote = Remote(argument, local.iov_len);
    Checked(process_vm_readv(call_.pid, &local, 1, &remote, 1, 0));
    text.resize(text.find('\0'));
    while (text.size() > 1 && text.back() == '/') text.pop_back();
    if (text.empty() || absl::StartsWith(text, "/proc/") ||
        absl::StartsWith(text, "/dev/fd/") ||
        absl::StartsWith(text, "/dev/std")) {
      return "/proc";
    }
    const int folder = form_.at ? Integer(argument - 1) : AT_FDCWD;
    const fs::path whole =
        fs::path(folder == AT_FDCWD
                     ? absl::StrCat("/proc/", call_.pid, "/cwd")
                     : absl::StrCat("/proc/", call_.pid, "/fd/", folder)) /
        text;
    fs::path path = fs::canonical(whole.parent_path()) / whole.filename();
    constexpr int kMaxLinks = 40;
    for (int links = 0; follow && links < kMaxLinks &&
                        !files_.IsChanged(path) && fs::is_symlink(path);
         ++links) {
      const fs::path target = path.parent_path() / fs::read_symlink(path);
      path = fs::canonical(target.parent_path()) / target.filename();
    }
    return path;
  }

  FileAnswer Decide() {
    const int first = form_.path;
    const int second = first + (form_.at ? 2 : 1);
    switch (form_.op) {
      case FileOp::kOpen:
        return files_.Open(PathAt(first, (flags_ & (O_NOFOLLOW | O_EXCL)) == 0),
                           flags_);
      case FileOp::kTruncate:
        return files_.Open(PathAt(first, true), O_WRONLY);
      case FileOp::kCreate:
        return files_.Create(PathAt(first, false));
      case FileOp::kLink:
        return files_.Link(PathAt(first, (flags_ & AT_SYMLINK_FOLLOW) != 0),
                           PathAt(second, false));
      case FileOp::kRemove:
        return files_.Remove(PathAt(first, false),
                             (flags_ & AT_REMOVEDIR) != 0);
      case FileOp::kRename:
        // As on a file system that has no such flags; callers then do without.
        if (flags_ != 0) return {.result = EINVAL};
        return files_.Rename(PathAt(first, false), PathAt(second, false));
      default:
        return files_.Look(PathAt(first, (flags_ & AT_SYMLINK_NOFOLLOW) == 0));
    }
  }

  template <typename Result>
  int64_t WriteBack(int argument, Result& result) const {
    const iovec local = {&result, sizeof result};
    const iovec remote = Remote(argument, sizeof result);
    Checked(process_vm_writev(call_.pid, &local, 1, &remote, 1, 0));
    return 0;
  }

  int64_t HandOver(int fd) const {
    seccomp_notif_addfd request = {
        .id = call_.id,
        .srcfd = static_cast<uint32_t>(fd),
        .newfd_flags = static_cast<uint32_t>(flags_ & O_CLOEXEC)};
    const int theirs = ioctl(listener_, SECCOMP_IOCTL_NOTIF_ADDFD, &request);
    close(fd);
    return Checked(theirs);
  }

  // Makes the call here, on `copy`, and returns its result.
  int64_t RunOn(const fs::path& copy) const {
    const int no_follow = flags_ & AT_SYMLINK_NOFOLLOW;
    switch (form_.op) {
      case FileOp::kOpen:
        return HandOver(static_cast<int>(Checked(
            open(copy.c_str(), (flags_ & ~(O_CREAT | O_EXCL)) | O_CLOEXEC))));
      case FileOp::kTruncate:
        return Checked(truncate(copy.c_str(), call_.data.args[1]));
      case FileOp::kStat: {
        struct stat status = {};
        Checked(fstatat(AT_FDCWD, copy.c_str(), &status, no_follow));
        return WriteBack(form_.path + 1, status);
      }
      case FileOp::kStatx: {
        struct statx status = {};
        Checked(statx(AT_FDCWD, copy.c_str(), no_follow, Integer(3), &status));
        return WriteBack(4, status);
      }
      default:
        return Checked(access(copy.c_str(), Integer(form_.path + 1)));
    }
  }

  const int listener_;
  const seccomp_notif& call_;
  TrialFiles& files_;
  const CallForm& form_;
  const int flags_;
};

}  // namespace

std::vector<int> GuardedCalls() {
  std::vector<int> numbers;
  for (const CallForm& form : kCallForms) numbers.push_back(form.number);
  return numbers;
}

void AnswerNextCall(int listener, TrialFiles& files) {
  seccomp_notif call = {};
  // Either ioctl fails if the caller has died meanwhile.
  if (ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &call) != 0) return;
  seccomp_notif_resp response = HeldCall(listener, call, files).Answer();
  ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &response);
}

}  // namespace nanhound
