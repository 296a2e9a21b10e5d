// What running a slice measures, as plain numbers that need no LibTorch.
#ifndef NANHOUND_REPLAY_RESULTS_H_
#define NANHOUND_REPLAY_RESULTS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace nanhound::replay {

// How far the comparison of a step that disagrees with fp32 goes.
enum class Depth {
  kVerdict,
  kSites,        // Those that add the error, and a fix.
  kSmallestFix,  // Until no site of the fix can be left out.
};

// The relative error up to which a result counts as that of fp32.
inline constexpr double kTolerance = 0.1;

// The positions of the recorded run and the fp32 run in every list of runs.
inline constexpr size_t kRecordedRun = 0;
inline constexpr size_t kReferenceRun = 1;

struct Stats {
  std::string dtype;
  double max_abs = 0;  // The largest finite magnitude.
  // Against the fp32 run, in the L2 norm, over the elements finite in both.
  double relative_error = 0;
  int64_t flushed_to_zero = 0;  // Zero here, but not in the fp32 run.
  int64_t nan = 0;
  int64_t pos_inf = 0;
  int64_t neg_inf = 0;

  int64_t non_finite() const { return nan + pos_inf + neg_inf; }
};

// An op raised, or would have asserted. The run ends there.
struct OpFailure {
  int op = 0;
  std::string message;  // Printable.
  bool bad_index = false;
};

struct RunResult {
  std::string name;          // "recorded", "fp32", or one of kWhatIfs.
  std::vector<Stats> ops;    // Over all outputs of each op that ran.
  std::vector<Stats> sinks;  // All zero where it was not reached.
  // Whether each sink is also finite in its recorded dtype.
  bool sinks_fit = true;
  std::optional<OpFailure> failure;
  std::vector<int> without_fp32_kernel;
};

// The slice run once more, with some ops in another precision.
struct Trial {
  bool cures = false;
  // How far the origin's inputs are from fp32's, where the fault was.
  double input_error = 0;
};

struct ElementComparison {
  struct Number {
    std::string name;
    double value = 0;
  };
  std::vector<int64_t> index;
  std::vector<Number> inputs;   // What an elementwise op read there.
  std::vector<Number> results;  // By run.
  double error = 0;             // Absolute, of the compared run.
};

// The origin run alone, on the inputs that it saw.
struct OriginCheck {
  std::string skipped;   // Why it could not be run alone, if so.
  std::string mismatch;  // How it differs from the recording, if it does.
  bool bit_exact = false;
  // Of its worst output against the recorded one, as in Stats; at least 1 if
  // integers or non-finite values differ. Nothing if no output was compared.
  std::optional<double> error_from_recording;
  std::vector<RunResult> runs;
  // The run that the rest compares with fp32; empty if an op raised.
  std::string compared;
  std::vector<int64_t> sizes;
  int64_t elements = 0;
  int64_t diverging = 0;
  // Some of those that diverge; if none does, some non-finite ones.
  std::vector<ElementComparison> examples;
};

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_RESULTS_H_
