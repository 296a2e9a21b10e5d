#ifndef NANHOUND_PROTO_BASE_STATUS_MACROS_H_
#define NANHOUND_PROTO_BASE_STATUS_MACROS_H_

#include <utility>

#include "absl/status/status.h"

#define NANHOUND_RETURN_IF_ERROR(expression)                                  \
  do {                                                                        \
    if (absl::Status nanhound_status = (expression); !nanhound_status.ok()) { \
      return nanhound_status;                                                 \
    }                                                                         \
  } while (false)

#define NANHOUND_JOIN_TOKENS(a, b) a##b
#define NANHOUND_JOIN(a, b) NANHOUND_JOIN_TOKENS(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define NANHOUND_ASSIGN_OR_RETURN_VIA(holder, target, expression) \
  auto holder = (expression);                                     \
  if (!holder.ok()) return holder.status();                       \
  target = *std::move(holder)
// NOLINTEND(bugprone-macro-parentheses)

#define NANHOUND_ASSIGN_OR_RETURN(target, expression)                     \
  NANHOUND_ASSIGN_OR_RETURN_VIA(NANHOUND_JOIN(nanhound_result, __LINE__), \
                                target, expression)

#endif  // NANHOUND_PROTO_BASE_STATUS_MACROS_H_
