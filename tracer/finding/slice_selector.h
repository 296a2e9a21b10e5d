// A slice should reach from where precision was lost to the damage, and yet
// keep to its budget. If the whole batch does not allow both, this looks for
// the part of it that does, and leaves ops out only where that is not enough.
// docs/slices.md gives the rules.
#ifndef NANHOUND_TRACER_FINDING_SLICE_SELECTOR_H_
#define NANHOUND_TRACER_FINDING_SLICE_SELECTOR_H_

#include "tracer/finding/slice_choice.h"

namespace nanhound {

// It needs the Tracer's lock, and may wait for the device.
SliceChoice ChooseSlice(SliceRequest request);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_FINDING_SLICE_SELECTOR_H_
