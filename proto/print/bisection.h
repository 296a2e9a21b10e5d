// The public text and JSON of `nanhound bisect` on a saved slice.
#ifndef NANHOUND_PROTO_PRINT_BISECTION_H_
#define NANHOUND_PROTO_PRINT_BISECTION_H_

#include <string>
#include <vector>

#include "proto/print/json.h"
#include "proto/replay.pb.h"

namespace nanhound {

// The public `advice`: how to make the fix, and then each remedy.
std::vector<std::string> AllAdvice(const pb::Bisection& bisection);

// Where a fix was written; both are empty if it was not.
struct SavedFix {
  std::string sites;
  std::string script;
};

Json BisectionJson(const pb::Bisection& bisection, const SavedFix& saved);

// Printable.
std::string BisectionText(const pb::Bisection& bisection,
                          const SavedFix& saved);

// The `script` field of both scopes; null if `path` is empty.
Json ScriptJson(const std::string& path, const pb::PlainFix& plain, bool proved,
                const std::string& reason);

}  // namespace nanhound

#endif  // NANHOUND_PROTO_PRINT_BISECTION_H_
