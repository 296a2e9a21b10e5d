// The way into replay for code that reasons about results, such as bisection.
// It keeps LibTorch, whose headers are slow to compile and whose ops throw,
// behind plain values and statuses.
#ifndef NANHOUND_REPLAY_REPLAYER_H_
#define NANHOUND_REPLAY_REPLAYER_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/io/trace_reader.h"
#include "proto/replay.pb.h"
#include "proto/trace.pb.h"
#include "replay/precision_plan.h"
#include "replay/results.h"

namespace nanhound::replay {

// Runs the slice of one finding. Its users need no LibTorch and meet no
// exception. The finding and the trace must outlive it. Not thread-safe.
class Replayer {
 public:
  // Fails, saying why, if there is nothing to replay or the slice is invalid,
  // refused or cannot run here. See LoadedSlice::Create() for `device`.
  static absl::StatusOr<std::unique_ptr<Replayer>> Create(
      const pb::Finding& finding, const TraceReader& trace,
      const std::string& device);

  ~Replayer();

  const pb::Finding& finding() const { return finding_; }
  const pb::Slice& slice() const { return finding_.slice(); }
  std::string device() const;
  bool device_differs() const;

  // See RunSideBySide(), Reproduce(), CheckOrigin(), CureOracle::first(),
  // CureOracle::Try() and SearchForRemedies().
  absl::StatusOr<std::vector<RunResult>> Compare(
      const std::vector<std::string>& what_ifs);
  absl::StatusOr<OriginCheck> ReproduceOriginAlone();
  absl::StatusOr<OriginCheck> CheckOriginAlone(
      const std::vector<std::string>& what_ifs);
  absl::StatusOr<int> FirstSuspect();
  absl::StatusOr<Trial> Try(const PrecisionPlan& plan);
  absl::StatusOr<std::vector<pb::Remedy>> TestRemedies(bool fp32_cures);

  // For a saved step. See step_comparison.h.
  absl::StatusOr<pb::Comparison> CompareStep(Depth depth);

 private:
  struct State;

  Replayer(const pb::Finding& finding, const TraceReader& trace);

  const pb::Finding& finding_;
  const TraceReader& trace_;
  std::unique_ptr<State> state_;
};

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_REPLAYER_H_
