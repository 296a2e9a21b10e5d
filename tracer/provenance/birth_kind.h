// A scan says only that an op's result is non-finite. Whether that is an
// overflow, a pole, an invalid operation or the work of other code is found
// here, by running the op again in its own precision and in fp64.
#ifndef NANHOUND_TRACER_PROVENANCE_BIRTH_KIND_H_
#define NANHOUND_TRACER_PROVENANCE_BIRTH_KIND_H_

#include <optional>
#include <vector>

#include "proto/trace.pb.h"
#include "tracer/site/launch_log.h"
#include "tracer/tape/operand_box.h"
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
  // Where all its bad elements lie, told apart by the outermost dimension.
  std::vector<Box> bad_boxes;
};

// It needs the Tracer's lock, is slow, and waits for the device. Of a large op
// it runs only a few samples. Without the op's tensors, it goes by its name.
BirthKind Diagnose(const Birth& birth);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_PROVENANCE_BIRTH_KIND_H_
