// What a finding says of its origin: the site, the kind, the element and the
// path to the damage. Guarded by the Tracer's lock.
#ifndef NANHOUND_TRACER_FINDING_ORIGIN_FACTS_H_
#define NANHOUND_TRACER_FINDING_ORIGIN_FACTS_H_

#include <optional>

#include "tracer/finding/batch_rows.h"
#include "tracer/finding/slice_choice.h"
#include "tracer/finding/slice_encoder.h"
#include "tracer/provenance/birth_kind.h"

namespace nanhound {

// What a finding is made from.
struct FindingRequest {
  pb::Severity severity = pb::INCIDENT;
  // To the damage. With none, the origin is `end.last` itself, of `kind`.
  Chain chain;
  pb::Kind kind = pb::KIND_OP_ERROR;
  std::optional<BirthKind> diagnosis;  // If it has been made already.
  pb::Damage damage;
  SliceRequest end;  // Set only `damaged`, `last` and `last_output`.
  EncodeOptions encoding;
};

// `op` is the birth's own.
const Operand& OperandOfBirth(const Birth& birth, const Op& op);

void DescribeOrigin(const OpContext& context, c10::ScalarType dtype,
                    pb::Finding* finding);
// For a request with a chain. It also fills in the diagnosis, and the rest of
// `found.end` if the origin's op is still held. Slow, and waits for the device.
void DescribeBirth(FindingRequest& found, Batches& batches,
                   pb::Finding* finding);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_FINDING_ORIGIN_FACTS_H_
