// An exception that ends the program or a test, as the front end describes it.
#ifndef NANHOUND_TRACER_DAMAGE_PROGRAM_ERROR_H_
#define NANHOUND_TRACER_DAMAGE_PROGRAM_ERROR_H_

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "proto/trace.pb.h"

namespace nanhound {

struct ProgramError {
  // What it may be about. The values are those of the Python package.
  enum class Topic {
    kValues = 0,
    kDtypes = 1,
    kOther = 2,  // A missing key, name or file.
  };

  // It has the stack, and the type and message in its failure.
  pb::Finding finding;
  std::string messages;  // Its own, and those of all that led to it.
  Topic topic = Topic::kValues;
  // For kDtypes, in parallel: the variables that the failing code was using.
  std::vector<std::string> names;
  std::vector<at::Tensor> tensors;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_DAMAGE_PROGRAM_ERROR_H_
