// A lookup reads a few rows of a table that may be larger than a whole slice.
// Only those rows are saved, each in its place, so that the indices stay the
// program's own. These need the Tracer's lock.
#ifndef NANHOUND_TRACER_FINDING_TABLE_ROWS_H_
#define NANHOUND_TRACER_FINDING_TABLE_ROWS_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "tracer/finding/slice_choice.h"
#include "tracer/tape/op_part.h"

namespace nanhound {

// Whether the op only copies a few rows out of a table that is large for this
// budget, and that no op of its step computed. Its output is then saved in
// place of the op: it is those rows, and no precision is lost in making it.
bool CopiesFromLargeTable(const Op& op, const OpDims& dims, int64_t budget);

// The most bytes that the rows take which the op reads on these ranges. Nothing
// if it is no lookup in a large table, or may read much of it.
std::optional<int64_t> BytesOfRowsRead(const OpDims& dims,
                                       const LabelRanges& ranges,
                                       int64_t budget);

// A box of the op's table for each run of rows that it read; none if the
// indices were lost. It waits for the device.
std::vector<Box> RowsRead(const OpDims& dims, const SliceChoice& choice);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_FINDING_TABLE_ROWS_H_
