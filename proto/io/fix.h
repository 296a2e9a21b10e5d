// A fix names the places in a program that must run in fp32. It has to find
// them again in a later run, on another machine, so it goes by names and lines.
#ifndef NANHOUND_PROTO_IO_FIX_H_
#define NANHOUND_PROTO_IO_FIX_H_

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "proto/options.pb.h"

namespace nanhound {

inline constexpr int kFixVersion = 1;

// What a fix promotes as one: an op (`add` and `add_` are one) in a module at
// a line. As with .float() in plain PyTorch, that takes in the op's backward
// formula and its recomputation under a checkpoint, so a site with a
// `forward_op` has that op's key. Files match by base name, so a fix outlives
// a move of the checkout.
std::string FixKey(const pb::Site& site);

// The site to put in a fix for `site`: the forward op's, if it has one.
pb::Site FixSite(const pb::Site& site);

// Accepts UTF-8 or UTF-16, with or without a byte order mark. An unknown field
// is an error that names it.
absl::StatusOr<pb::Fix> ReadFix(const std::string& path);
absl::Status WriteFix(const pb::Fix& fix, const std::string& path);

// Fails, naming the file and a site, if the fix at `path` changed no op of the
// run that `summary` sums up. The message is printable.
absl::Status CheckFixWasUsed(const std::string& path,
                             const pb::Summary& summary);

}  // namespace nanhound

#endif  // NANHOUND_PROTO_IO_FIX_H_
