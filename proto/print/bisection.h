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

Json BisectionJson(const pb::Bisection& bisection);

// Printable. `saved_to` is where the fix was written, if it was.
std::string BisectionText(const pb::Bisection& bisection,
                          const std::string& saved_to);

}  // namespace nanhound

#endif  // NANHOUND_PROTO_PRINT_BISECTION_H_
