#ifndef NANHOUND_KERNELS_CPU_TALLY_H_
#define NANHOUND_KERNELS_CPU_TALLY_H_

#include <cstdint>

#include "kernels/encoding.h"
#include "kernels/format.h"

namespace nanhound {

// Tallies `count` adjacent elements with vector instructions.
using RowTallier = Tally (*)(const char* data, int64_t count);

// For the widest vectors that this processor has.
RowTallier FastestRowTallier(Format format);

// For any processor of this architecture.
RowTallier PortableRowTallier(Format format);

double SumOfSquares(Format format, const char* data, int64_t count);

}  // namespace nanhound

#endif  // NANHOUND_KERNELS_CPU_TALLY_H_
