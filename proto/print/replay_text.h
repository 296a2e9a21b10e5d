// The report of `nanhound replay` for a terminal.
#ifndef NANHOUND_PROTO_PRINT_REPLAY_TEXT_H_
#define NANHOUND_PROTO_PRINT_REPLAY_TEXT_H_

#include <string>
#include <vector>

#include "proto/replay.pb.h"

namespace nanhound {

// Printable. Requires that `replay.origin` is a row of it.
std::string ReplayText(const pb::Replay& replay);

// "origin" and "divergence", as far as row `index` is them.
std::vector<std::string> MarksOfRow(const pb::Replay& replay, int index);

// Which rows a table shows: all of a short slice; of a long one, those within
// `reach` of a marked row, and the last two.
std::vector<bool> RowsToShow(const pb::Replay& replay, int reach);

// An empty result if that run ended before this row.
const pb::OpResult& ResultOfRun(const pb::Replay::Row& row,
                                const std::string& run);

}  // namespace nanhound

#endif  // NANHOUND_PROTO_PRINT_REPLAY_TEXT_H_
