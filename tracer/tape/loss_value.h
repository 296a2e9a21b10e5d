#ifndef NANHOUND_TRACER_TAPE_LOSS_VALUE_H_
#define NANHOUND_TRACER_TAPE_LOSS_VALUE_H_

#include <atomic>
#include <memory>

namespace nanhound {

// Where a loss is put once a scan has read it, by any thread. NaN until then,
// and unless it is finite.
using LossValue = std::shared_ptr<std::atomic<double>>;

}  // namespace nanhound

#endif  // NANHOUND_TRACER_TAPE_LOSS_VALUE_H_
