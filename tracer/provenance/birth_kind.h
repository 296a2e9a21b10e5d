#ifndef NANHOUND_TRACER_PROVENANCE_BIRTH_KIND_H_
#define NANHOUND_TRACER_PROVENANCE_BIRTH_KIND_H_

#include <optional>

#include "proto/trace.pb.h"
#include "tracer/site/launch_log.h"
#include "tracer/tape/taint.h"

namespace nanhound {

struct BirthKind {
  pb::Kind kind = pb::KIND_UNSPECIFIED;
  // The op fails in fp64 as well, so its inputs are wrong and not just large.
  bool fails_when_wide = false;
  // The op is innocent: code outside the dispatcher wrote the value.
  bool outside_dispatcher = false;
  std::optional<ForeignLaunch> launch;  // That code's kernel, if it is known.
  std::optional<pb::Element> element;
};

// Finds out what kind of birth this is by running its op again, which is slow
// and waits for the device. Without the op's tensors, it goes by the op's name.
// It needs the Tracer's lock.
BirthKind Diagnose(const Birth& birth);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_PROVENANCE_BIRTH_KIND_H_
