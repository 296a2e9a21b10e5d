// Any op may turn out to be an origin, so every op must say where it ran, and
// cheaply. This table interns stacks and names as small integers, and turns
// them back into a site for the few ops that are reported.
#ifndef NANHOUND_TRACER_SITE_SITE_TABLE_H_
#define NANHOUND_TRACER_SITE_SITE_TABLE_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "proto/trace.pb.h"
#include "tracer/base/locks.h"
#include "tracer/site/op_context.h"

namespace nanhound {

// Ids stay valid as long as the table lives. Thread-safe.
//
// A recursive model reaches one line by ever new paths. So that memory stays
// flat, only the first few hundred stacks of a line are kept whole. Later ones
// are cut to the two frames that make the site: the innermost, and the user's.
class SiteTable {
 public:
  // The text of a source line. It may take the GIL.
  using LineReader = const char* (*)(const char* file, int line);
  // The number of the notebook cell that a file stands for, as text. Likewise.
  using CellReader = const char* (*)(const char* file);

  // The table of the process.
  static SiteTable& Get();

  // Files under these folders are not the user's own code. Call it before any
  // stack is taken.
  void SetLibraryFolders(std::vector<std::string> folders);
  void SetLineReader(LineReader reader) { line_reader_ = reader; }
  void SetCellReader(CellReader reader) { cell_reader_ = reader; }

  // A module's path and type, or a lone name. Never 0.
  uint32_t InternName(absl::string_view name, absl::string_view type = "");
  std::string Name(uint32_t id);

  // The caller makes up a key for each frame and each stack. A key that the
  // table has kept must never come to stand for another.
  struct NewFrame {
    uint64_t key = 0;
    std::optional<pb::Frame> frame;  // It may be left out if HasFrame(key).
  };
  struct AddedStack {
    uint32_t id = 0;  // 0 only once the table is full.
    bool kept_keys = false;
  };
  bool HasFrame(uint64_t key);
  uint32_t FindStack(uint64_t key);  // 0 if it is not there, or was cut.
  AddedStack AddStack(uint64_t key, absl::Span<const NewFrame> innermost_first);
  // How often AddStack() found the table full.
  uint64_t lost_stacks();

  // Equal for two contexts of one site.
  uint64_t SiteKey(const OpContext& context);
  // With no source text, which is slow to get: see AddText.
  pb::Site SiteOf(const OpContext& context);
  // Innermost first, without nanhound's own.
  std::vector<pb::Frame> Frames(uint32_t stack);
  // These read the source's text, so they may take the GIL.
  void AddText(pb::Frame* frame);
  void AddText(pb::Site* site);

  // Sets `frame` and `source` from frames, innermost first, and marks those
  // that are the user's.
  void Locate(absl::Span<pb::Frame* const> frames, pb::Site* site);

 private:
  struct Frame {
    pb::Frame frame;
    uint64_t line_key = 0;  // Of its file and line.
    bool ours = false;
    bool plumbing = false;
  };
  struct Stack {
    std::vector<const Frame*> frames;
    const Frame* innermost = nullptr;
    const Frame* user = nullptr;
  };

  bool IsUserFile(absl::string_view file) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(TableMutex());
  Frame Classify(const pb::Frame& frame) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(TableMutex());
  uint32_t Keep(absl::Span<const NewFrame> innermost_first)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(TableMutex());

  // For the stacks that share their innermost line and their user's line.
  struct Line {
    uint32_t whole_stacks = 0;
    uint32_t cut_stack = 0;
  };

  std::atomic<LineReader> line_reader_ = nullptr;
  std::atomic<CellReader> cell_reader_ = nullptr;
  std::vector<std::string> library_folders_ ABSL_GUARDED_BY(TableMutex());
  std::deque<std::pair<std::string, std::string>> names_
      ABSL_GUARDED_BY(TableMutex()){{"", ""}};
  // By the hash of the name and the type.
  absl::flat_hash_map<uint64_t, uint32_t> name_ids_
      ABSL_GUARDED_BY(TableMutex());
  absl::node_hash_map<uint64_t, Frame> frames_ ABSL_GUARDED_BY(TableMutex());
  std::deque<Stack> stacks_ ABSL_GUARDED_BY(TableMutex()){Stack()};
  absl::flat_hash_map<uint64_t, uint32_t> stack_ids_
      ABSL_GUARDED_BY(TableMutex());
  absl::flat_hash_map<uint64_t, Line> lines_ ABSL_GUARDED_BY(TableMutex());
  size_t frames_in_stacks_ ABSL_GUARDED_BY(TableMutex()) = 0;
  uint64_t lost_stacks_ ABSL_GUARDED_BY(TableMutex()) = 0;
};

// A site of the process's table, with its source text. It may take the GIL.
pb::Site FullSite(const OpContext& context);
// The same for a stack's frames, innermost first.
void AddStack(uint32_t stack,
              google::protobuf::RepeatedPtrField<pb::Frame>* frames);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_SITE_SITE_TABLE_H_
