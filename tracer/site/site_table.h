#ifndef NANHOUND_TRACER_SITE_SITE_TABLE_H_
#define NANHOUND_TRACER_SITE_SITE_TABLE_H_

#include <cstdint>
#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "proto/trace.pb.h"
#include "tracer/site/op_context.h"

namespace nanhound {

// Interns stacks and names, so that an op can say where it ran in a few
// integers, and turns those back into sites. It lives as long as the process,
// and stops taking new stacks at a fixed number. Thread-safe.
class SiteTable {
 public:
  // The text of a source line. It may take the GIL.
  using LineReader = const char* (*)(const char* file, int line);

  static SiteTable& Get();

  // Files under these folders are not the user's own code. Call it before any
  // stack is taken.
  void SetLibraryFolders(std::vector<std::string> folders);
  void SetLineReader(LineReader reader) { line_reader_ = reader; }

  // A module's path and type, or a lone name. Never 0.
  uint32_t InternName(absl::string_view name, absl::string_view type = "");
  std::string Name(uint32_t id);

  // Frames and stacks are known by a key that their source makes up.
  struct NewFrame {
    uint64_t key = 0;
    pb::Frame frame;
  };
  uint32_t FindStack(uint64_t key);
  uint32_t AddStack(uint64_t key, absl::Span<const NewFrame> innermost_first);

  // Equal for two contexts of one site.
  uint64_t SiteKey(const OpContext& context);
  // With no source text, which is slow to get: see AddText.
  pb::Site SiteOf(const OpContext& context);
  // Innermost first, without nanhound's own.
  std::vector<pb::Frame> Frames(uint32_t stack);
  void AddText(pb::Frame* frame);

  // Sets `frame` and `source` from frames, innermost first, and marks those
  // that are the user's.
  void Locate(absl::Span<pb::Frame* const> frames, pb::Site* site);

 private:
  struct Stack {
    std::vector<const pb::Frame*> frames;
    const pb::Frame* innermost = nullptr;
    const pb::Frame* user = nullptr;
    uint64_t line_key = 0;  // Of `innermost`.
  };

  bool IsUserFile(absl::string_view file) const;

  std::vector<std::string> library_folders_;
  LineReader line_reader_ = nullptr;
  std::deque<std::pair<std::string, std::string>> names_{{"", ""}};
  absl::flat_hash_map<uint64_t, uint32_t> name_ids_;  // By hash.
  std::deque<pb::Frame> frames_;
  absl::flat_hash_map<uint64_t, const pb::Frame*> frames_by_key_;
  std::deque<Stack> stacks_{Stack()};
  absl::flat_hash_map<uint64_t, uint32_t> stack_ids_;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_SITE_SITE_TABLE_H_
