// A fix lists one site for each op in each layer, and many of them are lines of
// torch. A person thinks in lines of their own code and in modules, so this
// words a fix in those terms. All results are printable.
#ifndef NANHOUND_PROTO_PRINT_FIX_ADVICE_H_
#define NANHOUND_PROTO_PRINT_FIX_ADVICE_H_

#include <string>
#include <vector>

#include "proto/options.pb.h"

namespace nanhound {

// Such a line is never the one to edit.
bool IsTorchLine(const pb::Frame& frame);

// Module names that differ only in one number, as the layers of a stack do.
struct ModuleSeries {
  std::string before;  // The whole name, if `numbers` is empty.
  std::vector<int> numbers;
  std::string after;
};
// In the order of each series' first name. These hold the names as they are.
std::vector<ModuleSeries> InSeries(const std::vector<std::string>& modules);

// "blocks.{0-3,7}.mlp", for each series.
std::vector<std::string> ModulePatterns(
    const std::vector<std::string>& modules);

// One entry for each line of code, however many layers run it:
// "add, mul at model.py:21 in blocks.{0-11}.mlp".
std::vector<std::string> SiteGroups(const pb::Fix& fix);

// A sentence for each line of the user's that `plain` would have edited, with
// or without those for which fix.py stands in.
std::vector<std::string> EditSentences(const pb::PlainFix& plain,
                                       bool only_needed);

// All that `plain` asks for, in sentences. They never name a file of torch.
std::vector<std::string> PlainAdvice(const pb::PlainFix& plain);

}  // namespace nanhound

#endif  // NANHOUND_PROTO_PRINT_FIX_ADVICE_H_
