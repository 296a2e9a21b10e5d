// What the rules in this folder share to describe the damage that they find.
// These need the Tracer's lock.
#ifndef NANHOUND_TRACER_DAMAGE_DAMAGE_RECORD_H_
#define NANHOUND_TRACER_DAMAGE_DAMAGE_RECORD_H_

#include "proto/trace.pb.h"
#include "tracer/site/site_table.h"
#include "tracer/tape/scan_item.h"
#include "tracer/tape/tape.h"

namespace nanhound {

// Damage of `role.type` to `value`, as seen by the op with this context.
inline pb::Damage DamageAt(const OpContext& context, Role role,
                           const Value& value) {
  pb::Damage damage;
  damage.set_type(role.type);
  damage.set_gradient(role.gradient);
  damage.set_step(context.step);
  damage.set_name(SiteTable::Get().Name(role.name));
  *damage.mutable_site() = SiteTable::Get().SiteOf(context);
  *damage.mutable_census() = ToProto(value.census);
  return damage;
}

// The chain most to blame for the operand; null if it is on none.
inline Chain WorstOf(const Operand& operand) {
  const Taint* taint = operand.value ? operand.value->chains() : nullptr;
  return taint ? taint->Worst() : nullptr;
}

}  // namespace nanhound

#endif  // NANHOUND_TRACER_DAMAGE_DAMAGE_RECORD_H_
