// A kernel that asserts destroys the CUDA context with every tensor in it, and
// the error surfaces only at some later op. Pinned host memory stays readable,
// so small kernels queued around each op that may assert leave their answers
// there. These run in healthy programs too, and need the Tracer's lock.
#ifndef NANHOUND_TRACER_RECORD_ASSERT_GUARDS_H_
#define NANHOUND_TRACER_RECORD_ASSERT_GUARDS_H_

#include <memory>

#include "tracer/record/scan_queue.h"
#include "tracer/tape/tape.h"

namespace nanhound {

// The op's first input that is not on the CPU, or null.
const Operand* GpuInput(const Op& op);

// Queues a check of each index argument, and adds it to the op's guards.
void QueueGuards(Op& op, Arguments arguments, ScanQueue* scans);

// The first guard that has found an index out of range, or null.
const IndexGuard* BadGuardOf(const Op& op);

// For an op with a GPU input: an empty scan, which is ready once its stream has
// come this far with no assert. Null if it could not be queued.
std::unique_ptr<PendingScan> QueueMarker(const Op& op, ScanQueue* scans);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_RECORD_ASSERT_GUARDS_H_
