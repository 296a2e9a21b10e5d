// A fix file needs nanhound at run time, and its line numbers go stale. fix.py
// makes the same fix with torch alone, so that a person can commit it.
#ifndef NANHOUND_PROTO_PRINT_FIX_SCRIPT_H_
#define NANHOUND_PROTO_PRINT_FIX_SCRIPT_H_

#include <string>

#include "absl/status/statusor.h"
#include "proto/options.pb.h"

namespace nanhound {

// Whether apply(model) has anything to do.
bool ChangesModel(const pb::PlainFix& plain);

// The source of fix.py. Text from the program stays inside its strings and
// comments.
std::string FixScript(const pb::PlainFix& plain);

// Writes the script beside the fix file at `fix_path`, under a name that Python
// can import, and returns its path. It replaces only a script that it wrote:
// with a train.py of the user's there, train.json gets train_fix.py.
absl::StatusOr<std::string> WriteFixScript(const pb::PlainFix& plain,
                                           const std::string& fix_path);

}  // namespace nanhound

#endif  // NANHOUND_PROTO_PRINT_FIX_SCRIPT_H_
