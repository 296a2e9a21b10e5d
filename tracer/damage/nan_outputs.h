// In a program that never trains, a NaN in a model's output is the damage. But
// a server pads its batch to a fixed size, and the padding rows may be NaN. So
// this follows what the program does with such an output, and excuses the NaNs
// that it leaves out.
#ifndef NANHOUND_TRACER_DAMAGE_NAN_OUTPUTS_H_
#define NANHOUND_TRACER_DAMAGE_NAN_OUTPUTS_H_

#include <cstdint>
#include <deque>
#include <vector>

#include "absl/functional/function_ref.h"
#include "tracer/finding/finding_builder.h"
#include "tracer/tape/tape.h"

namespace nanhound {

// Guarded by the Tracer's lock.
class NanOutputs {
 public:
  // `output` holds a NaN that was born at `site`. `prepare` is called only for
  // a site's first.
  void Add(const Operand& output, uint64_t site,
           absl::FunctionRef<Report()> prepare);
  // For each op and check as it settles.
  void Follow(const Op& op);

  // Takes over a warning that the program read a NaN from `site`. False if no
  // output has held one from there.
  bool TakeOverRead(uint64_t site);

  // Forgets all, unless the program has used or read one of the NaNs.
  void ForgetIfUnused();

  // Forgets all, and gives those that the program has not left out: the first
  // as an incident if `is_damage`, and the rest as warnings if it read them.
  std::vector<Report> Take(bool is_damage);

 private:
  struct Origin {
    Report report;
    bool left_out = false;  // Ops took all the rest of an output.
    bool used = false;
    bool is_no_padding = false;
    bool read = false;
  };
  struct Output {
    uint64_t storage;
    Region region;
    size_t origin;
    int64_t elements_to_take;   // Of those that are not NaN.
    std::vector<Region> taken;  // The latest parts that had no NaN.
  };

  static void TakePart(Output& output, const Region& part);

  std::vector<Origin> origins_;
  std::deque<Output> latest_;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_DAMAGE_NAN_OUTPUTS_H_
