// An error that ends the program is often only the last effect of a NaN, and on
// a GPU it is raised by some later op than the one that failed. This finds the
// op that failed, and the chain that led to it if there is one.
#ifndef NANHOUND_TRACER_DAMAGE_FAILURE_ANALYZER_H_
#define NANHOUND_TRACER_DAMAGE_FAILURE_ANALYZER_H_

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>

#include "proto/trace.pb.h"
#include "tracer/damage/damage_detector.h"
#include "tracer/damage/program_error.h"
#include "tracer/finding/finding_builder.h"
#include "tracer/record/scan_queue.h"
#include "tracer/record/window.h"

namespace nanhound {

// Handles an op that raised, a kernel that asserted, and an exception outside
// any op. Guarded by the Tracer's lock.
// The pointees must outlive it.
class FailureAnalyzer {
 public:
  FailureAnalyzer(ScanQueue* scans, Window* window,
                  const DamageDetector* damage, FindingBuilder* findings)
      : scans_(scans), window_(window), damage_(damage), findings_(findings) {}

  // Queues a look at the indices of a GPU op that may assert. If a NaN may have
  // reached it, this waits for the open verdicts; and if the op is then bound
  // to assert, it copies the finding to the host while the context still lives.
  void BeforeOp(const Shared<Op>& op, Arguments arguments);
  void AfterOp(Op& op);

  // The op raised. That is an incident only if the exception ends the program.
  void NoteFailure(const Shared<Op>& op, Arguments arguments);

  // Call it once, when ScanQueue::health() has gone bad.
  void ReportLostDevice();

  // The inputs of `variables` are the error's tensors. It is on no tape.
  void ReportException(ProgramError error, const Op& variables);

 private:
  struct Failure {
    Weak<Op> op;  // A caught error must not keep tensors alive.
    OpContext context;
    pb::Failure facts;
  };

  Report PrepareFailure(const Shared<Op>& op, pb::Failure facts,
                        pb::Damage::Type type);
  void ReportUnknownKernel();
  void ReportProgramError(ProgramError error, const Op& variables);
  void AddDtypes(ProgramError& error, const Op& variables) const;

  ScanQueue* const scans_;
  Window* const window_;
  const DamageDetector* const damage_;
  FindingBuilder* const findings_;
  std::deque<Failure> failures_;  // The latest few.
  // Made ahead of an op that is bound to assert, and that op's sequence number.
  std::optional<Report> prepared_report_;
  uint64_t prepared_sequence_ = 0;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_DAMAGE_FAILURE_ANALYZER_H_
