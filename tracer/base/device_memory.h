#ifndef NANHOUND_TRACER_BASE_DEVICE_MEMORY_H_
#define NANHOUND_TRACER_BASE_DEVICE_MEMORY_H_

#include <cstdint>

namespace nanhound {

// In bytes.
struct DeviceMemory {
  int64_t total = 0;  // That this process may use.
  int64_t used = 0;   // By this process, with what the window holds.
  int64_t spare = 0;  // What it could still allocate.
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_BASE_DEVICE_MEMORY_H_
