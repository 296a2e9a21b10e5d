// What every op on the tape remembers of where it ran. It is plain data, cheap
// to copy, and SiteTable turns it into a pb::Site.
#ifndef NANHOUND_TRACER_SITE_OP_CONTEXT_H_
#define NANHOUND_TRACER_SITE_OP_CONTEXT_H_

#include <cstdint>

#include "proto/trace.pb.h"

namespace nanhound {

struct OpTraits;

// Ids are those of the process's SiteTable, and 0 stands for none.
struct OpSite {
  const OpTraits* op = nullptr;
  uint32_t stack = 0;
  uint32_t module = 0;
};

// Where and when an op ran: all that its site is made from, as plain data.
struct OpContext {
  OpSite own;      // In backward, only the frames entered since backward().
  OpSite forward;  // In backward, of the op that made the autograd node.
  int64_t step = 0;
  uint32_t node = 0;
  pb::Phase phase = pb::FORWARD;
  bool autocast = false;
  bool in_graph = false;     // Autograd recorded it.
  uint32_t compiled_op = 0;  // See pb::Site.
  uint32_t call = 0;         // See pb::Finding::call.
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_SITE_OP_CONTEXT_H_
