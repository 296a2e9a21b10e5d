#include "tracer/site/site_table.h"

#include <algorithm>
#include <fstream>

#include "absl/hash/hash.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "proto/base/text.h"
#include "tracer/ops/op_traits.h"

namespace nanhound {
namespace {

constexpr uint32_t kMaxWholeStacksOfLine = 256;
// Past either of these, every new stack is cut.
constexpr size_t kMaxWholeStacks = 100'000;
constexpr size_t kMaxFramesInStacks = 4'000'000;
// Only a program that goes on generating source files gets this far.
constexpr size_t kMaxStacks = 300'000;
constexpr size_t kMaxLineLength = 400;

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
  static SiteTable& table = *new SiteTable;
  return table;
}

void SiteTable::SetLibraryFolders(std::vector<std::string> folders) {
  const Lock lock(TableMutex());
  library_folders_ = std::move(folders);
}

uint32_t SiteTable::InternName(absl::string_view name, absl::string_view type) {
  const Lock lock(TableMutex());
  const auto [entry, added] =
      name_ids_.try_emplace(absl::HashOf(name, type), names_.size());
  if (added) names_.emplace_back(ValidUtf8(name), ValidUtf8(type));
  return entry->second;
}

std::string SiteTable::Name(uint32_t id) {
  const Lock lock(TableMutex());
  return names_[id].first;
}

bool SiteTable::HasFrame(uint64_t key) {
  const Lock lock(TableMutex());
  return frames_.contains(key);
}

uint32_t SiteTable::FindStack(uint64_t key) {
  const Lock lock(TableMutex());
  const auto found = stack_ids_.find(key);
  return found == stack_ids_.end() ? 0 : found->second;
}

SiteTable::AddedStack SiteTable::AddStack(
    uint64_t key, absl::Span<const NewFrame> innermost_first) {
  const Lock lock(TableMutex());
  // The innermost frame, then the user's if that is another.
  std::vector<NewFrame> site_frames;
  uint64_t line_key = 0;
  for (const NewFrame& item : innermost_first) {
    const auto known = frames_.find(item.key);
    std::optional<Frame> fresh;
    const Frame& frame = known != frames_.end()
                             ? known->second
                             : fresh.emplace(Classify(item.frame.value()));
    if (frame.plumbing) continue;
    if (site_frames.empty() || frame.frame.user()) {
      site_frames.push_back(item);
      line_key = absl::HashOf(line_key, frame.line_key);
    }
    if (frame.frame.user()) break;
  }

  if (stacks_.size() >= kMaxStacks) {
    const auto line = lines_.find(line_key);
    if (line != lines_.end()) return {line->second.cut_stack};
    ++lost_stacks_;
    return {};
  }
  Line& line = lines_[line_key];
  const bool is_new = line.cut_stack == 0;
  if (is_new) line.cut_stack = Keep(site_frames);
  if (line.whole_stacks == kMaxWholeStacksOfLine ||
      stack_ids_.size() >= kMaxWholeStacks ||
      frames_in_stacks_ >= kMaxFramesInStacks) {
    return {line.cut_stack, is_new};
  }
  ++line.whole_stacks;
  const uint32_t id = Keep(innermost_first);
  stack_ids_[key] = id;
  return {id, /*kept_keys=*/true};
}

uint32_t SiteTable::Keep(absl::Span<const NewFrame> innermost_first) {
  Stack& stack = stacks_.emplace_back();
  stack.frames.reserve(innermost_first.size());
  for (const NewFrame& item : innermost_first) {
    auto known = frames_.find(item.key);
    if (known == frames_.end()) {
      known = frames_.emplace(item.key, Classify(item.frame.value())).first;
    }
    const Frame* frame = &known->second;
    if (frame->ours) continue;
    stack.frames.push_back(frame);
    if (stack.user == nullptr && frame->frame.user()) stack.user = frame;
    if (stack.innermost == nullptr && !frame->plumbing) stack.innermost = frame;
  }
  frames_in_stacks_ += stack.frames.size();
  return stacks_.size() - 1;
}

SiteTable::Frame SiteTable::Classify(const pb::Frame& frame) const {
  Frame result{frame, absl::HashOf(frame.file(), frame.line()),
               IsOurs(frame.file()), IsPlumbing(frame.file())};
  // Every op under a mode passes through its handler, whoever wrote that.
  result.frame.set_user(IsUserFile(frame.file()) &&
                        frame.function() != "__torch_dispatch__");
  return result;
}

uint64_t SiteTable::lost_stacks() {
  const Lock lock(TableMutex());
  return lost_stacks_;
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
  const Lock lock(TableMutex());
  const OpSite& site = context.own.stack != 0 ? context.own : context.forward;
  const Frame* innermost = stacks_[site.stack].innermost;
  return absl::HashOf(context.own.op ? context.own.op->family : 0,
                      static_cast<int>(context.phase), context.own.module,
                      context.forward.module,
                      innermost ? innermost->line_key : 0, context.node);
}

pb::Site SiteTable::SiteOf(const OpContext& context) {
  const Lock lock(TableMutex());
  const Stack& own = stacks_[context.own.stack];
  const Stack& forward = stacks_[context.forward.stack];
  pb::Site site;
  if (context.own.op != nullptr) site.set_op(context.own.op->info.name());
  site.set_phase(context.phase);
  site.set_node(names_[context.node].first);
  site.set_compiled_op(names_[context.compiled_op].first);
  const auto& [path, type] =
      names_[context.own.module != 0 ? context.own.module
                                     : context.forward.module];
  site.set_module(path);
  site.set_module_type(type);
  if (own.innermost == nullptr && context.forward.op != nullptr) {
    site.set_forward_op(context.forward.op->info.name());
  }
  const Frame* frame = own.innermost ? own.innermost : forward.innermost;
  const Frame* source = own.user ? own.user : forward.user;
  if (frame != nullptr) {
    *site.mutable_frame() = frame->frame;
    *site.mutable_source() = (source ? source : frame)->frame;
  }
  return site;
}

std::vector<pb::Frame> SiteTable::Frames(uint32_t stack) {
  const Lock lock(TableMutex());
  std::vector<pb::Frame> frames;
  for (const Frame* frame : stacks_[stack].frames) {
    frames.push_back(frame->frame);
  }
  return frames;
}

void SiteTable::AddText(pb::Frame* frame) {
  if (frame->line() <= 0) return;
  if (const CellReader read_cell = cell_reader_) {
    const char* text = read_cell(frame->file().c_str());
    int cell = 0;
    if (text != nullptr && absl::SimpleAtoi(text, &cell)) frame->set_cell(cell);
  }
  if (!frame->text().empty()) return;
  const LineReader read = line_reader_;
  const char* text =
      read == nullptr ? nullptr : read(frame->file().c_str(), frame->line());
  const std::string line = text ? text : ReadLine(frame->file(), frame->line());
  frame->set_text(
      ValidUtf8(absl::StripAsciiWhitespace(line).substr(0, kMaxLineLength)));
}

void SiteTable::AddText(pb::Site* site) {
  if (site->has_frame()) AddText(site->mutable_frame());
  if (site->has_source()) AddText(site->mutable_source());
}

void SiteTable::Locate(absl::Span<pb::Frame* const> frames, pb::Site* site) {
  const Lock lock(TableMutex());
  for (pb::Frame* frame : frames) {
    frame->set_user(IsUserFile(frame->file()));
    if (!site->has_frame() && !IsPlumbing(frame->file())) {
      *site->mutable_frame() = *frame;
    }
    if (!site->has_source() && frame->user()) *site->mutable_source() = *frame;
  }
  if (!site->has_source()) *site->mutable_source() = site->frame();
}

void AddStack(uint32_t stack,
              google::protobuf::RepeatedPtrField<pb::Frame>* frames) {
  for (pb::Frame& frame : SiteTable::Get().Frames(stack)) {
    SiteTable::Get().AddText(&frame);
    frames->Add(std::move(frame));
  }
}

pb::Site FullSite(const OpContext& context) {
  pb::Site site = SiteTable::Get().SiteOf(context);
  SiteTable::Get().AddText(&site);
  return site;
}

}  // namespace nanhound
