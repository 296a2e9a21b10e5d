#ifndef NANHOUND_TRACER_FINDING_ENVIRONMENT_H_
#define NANHOUND_TRACER_FINDING_ENVIRONMENT_H_

#include <c10/core/Device.h>

#include <optional>

#include "proto/trace.pb.h"

namespace nanhound {

// Gives what only the front end knows, as the JSON of a pb::Header. It may take
// the GIL. The text stays valid until the next call.
using ProcessDescriber = const char* (*)();
void SetProcessDescriber(ProcessDescriber describer);

// A header for this process as it is now, without the run's id.
pb::Header DescribeProcess(std::optional<c10::Device> gpu);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_FINDING_ENVIRONMENT_H_
