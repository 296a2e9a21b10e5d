#include <cstdint>
#include <iostream>
#include <vector>

#include "absl/strings/str_cat.h"
#include "proto/base/status_macros.h"
#include "proto/base/text.h"
#include "proto/print/phrases.h"
#include "proto/run/run.h"
#include "tools/cli/commands/commands.h"
#include "tools/cli/report/json_report.h"
#include "tools/cli/report/tensor_part.h"
#include "tools/cli/report/text_report.h"
#include "tools/cli/tensors/saved_tensors.h"
#include "tools/cli/tensors/tensor_values.h"

namespace nanhound {
namespace {

std::vector<int64_t> Unflatten(size_t position, std::vector<int64_t> sizes) {
  for (auto size = sizes.rbegin(); size != sizes.rend(); ++size) {
    const int64_t index = position % *size;
    position /= *size;
    *size = index;
  }
  return sizes;
}

// Each line starts with the index of its first value, for grep.
void PrintValues(const SavedTensor& saved, const TensorValues& values) {
  constexpr size_t kValuesPerLine = 8;
  const std::vector<int64_t> stored = StoredSizes(saved.tensor);
  const TensorPart part(saved.tensor);
  std::cout << Printable(saved.name) << ": " << values.dtype().name << " "
            << Brackets(part.whole_sizes());
  if (part.is_partial()) std::cout << ", only " << part.Ranges() << " saved";
  if (Brackets(stored) != Brackets(saved.tensor.sizes())) {
    std::cout << ", expanded from " << Brackets(stored);
  }
  const size_t row = stored.empty() ? 1 : stored.back();
  for (size_t i = 0; i < values.size(); ++i) {
    if (i % row % kValuesPerLine == 0) {
      std::cout << "\n"
                << Brackets(part.WholeIndex(Unflatten(i, stored))) << " ";
    }
    std::cout << " " << ValueText(values.dtype(), values[i]);
  }
  std::cout << "\n";
}

absl::Status ShowTensor(const RunFinding& found, const std::string& name,
                        bool json) {
  NANHOUND_ASSIGN_OR_RETURN(const SavedTensor saved,
                            FindSavedTensor(found.finding, name));
  const absl::StatusOr<TensorValues> values =
      TensorValues::Read(*found.trace, saved.tensor);
  if (!values.ok()) {
    return {values.status().code(),
            absl::StrCat("cannot show ", saved.name, ": ",
                         values.status().message())};
  }
  if (json) {
    std::cout << JsonTensor(saved, *values);
  } else {
    PrintValues(saved, *values);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<int> ShowCommand(const ShowFlags& flags) {
  NANHOUND_ASSIGN_OR_RETURN(const Run run, OpenRun(flags.paths));
  const RunFinding* only = nullptr;
  if (flags.finding || flags.tensor) {
    NANHOUND_ASSIGN_OR_RETURN(only,
                              PickFinding(run, flags.finding.value_or(0)));
  }
  if (flags.tensor) {
    NANHOUND_RETURN_IF_ERROR(ShowTensor(*only, *flags.tensor, flags.json));
  } else if (flags.json) {
    std::cout << JsonReport(run, only);
  } else {
    std::cout << TextReport(run, {.paths = flags.paths,
                                  .only = only,
                                  .environment = flags.environment,
                                  .stack = flags.stack,
                                  .tensors = flags.tensors});
  }
  return 0;
}

}  // namespace nanhound
