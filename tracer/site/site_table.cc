#include "tracer/site/site_table.h"

#include <algorithm>
#include <fstream>
#include <mutex>

#include "absl/hash/hash.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "proto/base/text.h"
#include "tracer/base/locks.h"
#include "tracer/ops/op_traits.h"

namespace nanhound {
namespace {

constexpr size_t kMaxStacks = 200'000;
constexpr size_t kLongestLine = 400;

bool IsOurs(absl::string_view file) {
  return absl::StrContains(file, "/nanhound/_");
}

// These only pass an operator such as `1 - x` on. As the innermost frame, they
// would make one site of all its uses.
bool IsPlumbing(absl::string_view file) {
  return IsOurs(file) || absl::EndsWith(file, "/torch/_tensor.py") ||
         absl::EndsWith(file, "/torch/_ops.py") ||
         absl::EndsWith(file, "/torch/utils/_device.py") ||
         absl::StrContains(file, "/torch/include/");
}

std::string ReadLine(const std::string& file, int number) {
  std::ifstream in(file);
  std::string line;
  while (number > 0 && std::getline(in, line)) --number;
  return number == 0 ? line : "";
}

}  // namespace

SiteTable& SiteTable::Get() {
  static SiteTable& places = *new SiteTable;
  return places;
}

void SiteTable::SetLibraryFolders(std::vector<std::string> folders) {
  const std::lock_guard lock(TableMutex());
  library_folders_ = std::move(folders);
}

uint32_t SiteTable::InternName(absl::string_view name, absl::string_view type) {
  const std::lock_guard lock(TableMutex());
  const auto [entry, added] =
      name_ids_.try_emplace(absl::HashOf(name, type), names_.size());
  if (added) names_.emplace_back(ValidUtf8(name), ValidUtf8(type));
  return entry->second;
}

std::string SiteTable::Name(uint32_t id) {
  const std::lock_guard lock(TableMutex());
  return names_[id].first;
}

uint32_t SiteTable::FindStack(uint64_t key) {
  const std::lock_guard lock(TableMutex());
  const auto found = stack_ids_.find(key);
  return found == stack_ids_.end() ? 0 : found->second;
}

uint32_t SiteTable::AddStack(uint64_t key,
                             absl::Span<const NewFrame> innermost_first) {
  const std::lock_guard lock(TableMutex());
  if (stacks_.size() >= kMaxStacks) return 0;
  Stack& stack = stacks_.emplace_back();
  for (const NewFrame& item : innermost_first) {
    if (IsOurs(item.frame.file())) continue;
    const pb::Frame*& frame = frames_by_key_[item.key];
    if (frame == nullptr) {
      frames_.push_back(item.frame);
      frames_.back().set_user(IsUserFile(item.frame.file()));
      frame = &frames_.back();
    }
    stack.frames.push_back(frame);
    if (stack.user == nullptr && frame->user()) stack.user = frame;
    if (stack.innermost == nullptr && !IsPlumbing(frame->file())) {
      stack.innermost = frame;
      stack.line_key = absl::HashOf(frame->file(), frame->line());
    }
  }
  return stack_ids_[key] = stacks_.size() - 1;
}

bool SiteTable::IsUserFile(absl::string_view file) const {
  for (absl::string_view part : {"/site-packages/", "/dist-packages/",
                                 "/torchinductor_", "<frozen ", "<eval_with"}) {
    if (absl::StrContains(file, part)) return false;
  }
  return !IsPlumbing(file) &&
         std::none_of(library_folders_.begin(), library_folders_.end(),
                      [&](const std::string& folder) {
                        return absl::StartsWith(file, folder);
                      });
}

uint64_t SiteTable::SiteKey(const OpContext& context) {
  const std::lock_guard lock(TableMutex());
  const OpSite& place = context.own.stack != 0 ? context.own : context.forward;
  return absl::HashOf(context.own.op ? context.own.op->family : 0,
                      static_cast<int>(context.phase), context.own.module,
                      context.forward.module, stacks_[place.stack].line_key,
                      context.node);
}

pb::Site SiteTable::SiteOf(const OpContext& context) {
  const std::lock_guard lock(TableMutex());
  const Stack& own = stacks_[context.own.stack];
  const Stack& forward = stacks_[context.forward.stack];
  pb::Site site;
  if (context.own.op != nullptr) site.set_op(context.own.op->info.name());
  site.set_phase(context.phase);
  site.set_node(names_[context.node].first);
  const auto& [path, type] =
      names_[context.own.module != 0 ? context.own.module
                                     : context.forward.module];
  site.set_module(path);
  site.set_module_type(type);
  if (own.innermost == nullptr && context.forward.op != nullptr) {
    site.set_forward_op(context.forward.op->info.name());
  }
  const pb::Frame* frame = own.innermost ? own.innermost : forward.innermost;
  const pb::Frame* source = own.user ? own.user : forward.user;
  if (frame != nullptr) {
    *site.mutable_frame() = *frame;
    *site.mutable_source() = source ? *source : *frame;
  }
  return site;
}

std::vector<pb::Frame> SiteTable::Frames(uint32_t stack) {
  const std::lock_guard lock(TableMutex());
  std::vector<pb::Frame> frames;
  for (const pb::Frame* frame : stacks_[stack].frames) frames.push_back(*frame);
  return frames;
}

void SiteTable::AddText(pb::Frame* frame) {
  if (frame->line() <= 0 || !frame->text().empty()) return;
  const char* text = line_reader_ == nullptr
                         ? nullptr
                         : line_reader_(frame->file().c_str(), frame->line());
  const std::string line = text ? text : ReadLine(frame->file(), frame->line());
  frame->set_text(
      ValidUtf8(absl::StripAsciiWhitespace(line).substr(0, kLongestLine)));
}

void SiteTable::Locate(absl::Span<pb::Frame* const> frames, pb::Site* site) {
  const std::lock_guard lock(TableMutex());
  for (pb::Frame* frame : frames) {
    frame->set_user(IsUserFile(frame->file()));
    if (!site->has_frame() && !IsPlumbing(frame->file())) {
      *site->mutable_frame() = *frame;
    }
    if (!site->has_source() && frame->user()) *site->mutable_source() = *frame;
  }
  if (!site->has_source()) *site->mutable_source() = site->frame();
}

}  // namespace nanhound
