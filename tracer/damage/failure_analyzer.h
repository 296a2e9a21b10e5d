#ifndef NANHOUND_TRACER_DAMAGE_FAILURE_ANALYZER_H_
#define NANHOUND_TRACER_DAMAGE_FAILURE_ANALYZER_H_

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>

#include "proto/trace.pb.h"
#include "tracer/damage/damage_detector.h"
#include "tracer/finding/finding_builder.h"
#include "tracer/record/scan_queue.h"
#include "tracer/record/window.h"

namespace nanhound {

// Finds the cause when an error ends the program: an op that raised, a kernel
// that asserted, or an exception outside any op. Guarded by the Tracer's lock.
// The pointees must outlive it.
class FailureAnalyzer {
 public:
  FailureAnalyzer(ScanQueue* verdicts, Window* window,
                  const DamageDetector* judge, FindingBuilder* reporter)
      : scans_(verdicts),
        window_(window),
        damage_(judge),
        findings_(reporter) {}

  // Queues a look at the indices of a GPU op that may assert. If a NaN may have
  // reached it, this waits for the open verdicts; and if the op is then bound
  // to assert, it copies the finding to the host while the context still lives.
  void BeforeOp(const Shared<Op>& op, Arguments arguments);
  void AfterOp(Op& op);

  // The op raised. That is an incident only if the exception ends the program.
  void NoteFailure(const Shared<Op>& op, Arguments arguments);

  // Call it once, when ScanQueue::health() has gone bad.
  void ReportLostDevice();

  // `exception` has the stack, and the type and message in its failure.
  // `messages` are those of the exception and of all that led to it.
  void ReportException(pb::Finding exception, const std::string& messages,
                       int64_t step);

 private:
  struct Failure {
    Weak<Op> op;  // A caught error must not keep tensors alive.
    OpContext context;
    pb::Failure facts;
  };

  // For an op with a GPU input. Null if it could not be queued.
  std::unique_ptr<PendingScan> QueueMarker(const Op& op);
  void QueueGuards(Op& op, Arguments arguments);
  Report PrepareFailure(const Shared<Op>& op, pb::Failure facts,
                        pb::Damage::Type type);
  void ReportUnknownKernel();
  void ReportProgramError(pb::Finding exception, int64_t step);

  ScanQueue* const scans_;
  Window* const window_;
  const DamageDetector* const damage_;
  FindingBuilder* const findings_;
  std::deque<Failure> failures_;  // The latest few.
  std::optional<Report> prepared_report_;
  uint64_t will_sequence_ = 0;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_DAMAGE_FAILURE_ANALYZER_H_
