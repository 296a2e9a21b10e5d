#include "tools/cli/process/untraced_processes.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <set>
#include <sstream>
#include <system_error>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "proto/base/text.h"

namespace nanhound {
namespace {

namespace fs = std::filesystem;

fs::path ProcPath(pid_t pid, const char* name) {
  return absl::StrCat("/proc/", pid, "/", name);
}

// Empty if the process has ended. ReadFile() would trust the size, which is 0.
std::string ProcText(pid_t pid, const char* name) {
  std::ostringstream text;
  text << std::ifstream(ProcPath(pid, name)).rdbuf();
  return text.str();
}

pid_t ParentOf(pid_t pid) {
  // "pid (name) state parent ...", where the name may hold anything.
  const std::string stat = ProcText(pid, "stat");
  char state = 0;
  pid_t parent = 0;
  std::istringstream(stat.substr(stat.rfind(')') + 1)) >> state >> parent;
  return parent;
}

std::string VariableIn(const std::string& environment, absl::string_view name) {
  for (absl::string_view entry : absl::StrSplit(environment, '\0')) {
    if (absl::ConsumePrefix(&entry, name) && absl::ConsumePrefix(&entry, "=")) {
      return std::string{entry};
    }
  }
  return "";
}

// The option, if any, with which Python ignores PYTHONPATH or sitecustomize.
std::optional<char> IsolatingOption(const std::string& command_line) {
  const std::vector<std::string> words = absl::StrSplit(command_line, '\0');
  for (size_t i = 1; i < words.size() && absl::StartsWith(words[i], "-"); ++i) {
    const std::string& word = words[i];
    if (word == "-" || word == "--") break;
    const size_t at = word.find_first_of("IEScmWX");
    if (at == std::string::npos || word[1] == '-') continue;
    if (word[at] == 'c' || word[at] == 'm') break;
    if (word[at] != 'W' && word[at] != 'X') return word[at];
    if (at + 1 == word.size()) ++i;  // The next word is its value.
  }
  return std::nullopt;
}

// The first path that exists of `name` in each folder of `python_path`.
fs::path FindOnPath(const std::string& python_path, const char* name,
                    const fs::path& working_folder) {
  for (const absl::string_view folder : absl::StrSplit(python_path, ':')) {
    fs::path path = working_folder / std::string{folder} / name;
    if (std::error_code error; fs::exists(path, error)) return path;
  }
  return {};
}

bool SameFile(const fs::path& a, const fs::path& b) {
  std::error_code error;
  return fs::equivalent(a, b, error);
}

// The cause and the remedy, or "" if the hook will reach the process.
std::string WhyUnhooked(const pb::Header& process,
                        const std::string& command_line,
                        const std::string& environment,
                        const fs::path& hook_folder) {
  if (VariableIn(environment, "NANHOUND_OPTIONS").empty()) {
    return "its environment was cleared, so pass NANHOUND_OPTIONS, PYTHONPATH "
           "and LD_PRELOAD on to it";
  }
  if (!absl::StartsWith(BaseName(process.program()), "python")) {
    return absl::StrContains(VariableIn(environment, "LD_PRELOAD"),
                             "libnanhound_preload.so")
               ? ""
               : "it lacks nanhound's LD_PRELOAD, so give it to nanhound run "
                 "directly";
  }
  if (const std::optional<char> option = IsolatingOption(command_line)) {
    return absl::StrCat(
        "python -", std::string(1, *option),
        " skips nanhound's start-up hook, so leave that option out");
  }
  const fs::path hook =
      FindOnPath(VariableIn(environment, "PYTHONPATH"), "sitecustomize.py",
                 ProcPath(process.pid(), "cwd"));
  return SameFile(hook, hook_folder / "sitecustomize.py")
             ? ""
             : "its PYTHONPATH no longer starts with nanhound's start-up hook, "
               "so set it as PYTHONPATH=$PYTHONPATH:DIR";
}

pb::Header HeaderOf(pid_t pid, const std::string& environment) {
  pb::Header header;
  header.set_pid(pid);
  std::error_code unknown;
  header.set_program(
      ValidUtf8(fs::read_symlink(ProcPath(pid, "exe"), unknown).string()));
  int number = 0;
  if (absl::SimpleAtoi(VariableIn(environment, "RANK"), &number))
    header.set_rank(number);
  if (absl::SimpleAtoi(VariableIn(environment, "WORLD_SIZE"), &number))
    header.set_world_size(number);
  return header;
}

}  // namespace

UntracedProcesses::UntracedProcesses(fs::path hook_folder)
    : hook_folder_(std::move(hook_folder)) {}

void UntracedProcesses::Poll() {
  FindNewDescendants();
  for (auto& [pid, process] : descendants_) {
    if (parents_.contains(pid)) Inspect(pid, process);
  }
  std::erase_if(descendants_, [&](const auto& entry) {
    return !parents_.contains(entry.first) && entry.second.torch.empty();
  });
}

void UntracedProcesses::FindNewDescendants() {
  std::map<pid_t, pid_t> parents;
  std::vector<pid_t> added;
  std::error_code error;
  for (fs::directory_iterator entry("/proc", error);
       !error && entry != fs::directory_iterator(); entry.increment(error)) {
    pid_t pid = 0;
    if (!absl::SimpleAtoi(entry->path().filename().string(), &pid)) continue;
    const auto known = parents_.find(pid);
    if (known == parents_.end()) added.push_back(pid);
    parents[pid] = known == parents_.end() ? ParentOf(pid) : known->second;
  }
  parents_ = std::move(parents);

  const pid_t self = getpid();
  for (const pid_t pid : added) {
    std::vector<pid_t> ancestors;
    // Reused pids could form a loop, hence the bound.
    for (auto link = parents_.find(pid);
         link != parents_.end() && ancestors.size() < parents_.size();
         link = parents_.find(link->second)) {
      ancestors.push_back(link->second);
      if (link->second != self && !descendants_.contains(link->second))
        continue;
      if (link->second != self) {
        const std::vector<pid_t>& older =
            descendants_.at(link->second).ancestors;
        ancestors.insert(ancestors.end(), older.begin(), older.end());
      }
      descendants_[pid].ancestors = std::move(ancestors);
      break;
    }
  }
}

void UntracedProcesses::Inspect(pid_t pid, Descendant& process) const {
  const std::string command_line = ProcText(pid, "cmdline");
  if (command_line.empty()) return;
  if (command_line != process.command_line && process.torch.empty()) {
    const std::string environment = ProcText(pid, "environ");
    UntracedProcess suspect = {.header = HeaderOf(pid, environment)};
    // It may have ended, or started another program, between the reads.
    if (suspect.header.program().empty() ||
        ProcText(pid, "cmdline") != command_line)
      return;
    suspect.remedy =
        WhyUnhooked(suspect.header, command_line, environment, hook_folder_);
    process.command_line = command_line;
    process.python_path = VariableIn(environment, "PYTHONPATH");
    process.unhooked.reset();
    if (!suspect.remedy.empty()) process.unhooked = std::move(suspect);
  }
  if (!process.unhooked) return;

  const std::string maps = ProcText(pid, "maps");
  if (absl::StrContains(maps, "/libnanhound_tracer.so")) {
    // It traces itself, or has only overwritten its environment with a title.
    process.unhooked.reset();
  } else if (const size_t end = maps.find("/libc10.so");
             end != std::string::npos) {
    const size_t start = maps.find('/', maps.rfind('\n', end) + 1);
    process.torch =
        (fs::path(maps.substr(start, end - start)) / "..").lexically_normal();
  }
}

std::vector<UntracedProcess> UntracedProcesses::MissingFrom(
    const Run& run) const {
  std::set<int64_t> traced;
  for (const auto& trace : run.traces) traced.insert(trace->header().pid());
  const auto is_traced = [&](pid_t pid) { return traced.contains(pid); };
  std::vector<UntracedProcess> missing;
  for (const auto& [pid, process] : descendants_) {
    if (!process.unhooked || process.torch.empty() || is_traced(pid)) continue;
    // torch.compile starts its compilers with the parent's sys.path, and so
    // torch's own folder, as PYTHONPATH. They run none of the program's ops.
    if (std::any_of(process.ancestors.begin(), process.ancestors.end(),
                    is_traced) &&
        SameFile(FindOnPath(process.python_path, "torch", "."),
                 process.torch)) {
      continue;
    }
    missing.push_back(*process.unhooked);
  }
  return missing;
}

}  // namespace nanhound
