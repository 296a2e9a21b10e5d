#include "tracer/watch/unexplained.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "proto/base/text.h"
#include "tracer/ops/argument_codec.h"
#include "tracer/site/site_table.h"
#include "tracer/tape/scan_item.h"

namespace nanhound {
namespace {

// The entry that last wrote the checked tensor, or kNone.
uint32_t WriterOf(const FailedCheck& check, const StepLog& log) {
  if (check.entry == kNone) return kNone;
  const StorageId id = log.ArgumentsOf(check.entry)[0].storage;
  const uint32_t writer = id == kNone ? kNone : log.storages()[id].last_writer;
  return writer < check.entry ? writer : kNone;
}

}  // namespace

void ReportUnexplained(const FailedCheck& check, int64_t step,
                       const StepLog& log, const RerunResult& rerun,
                       Tracer* tracer) {
  pb::Finding finding;
  uint32_t entry = std::min(rerun.first_difference, WriterOf(check, log));
  if (!rerun.flaw.empty()) {
    finding.set_kind(pb::KIND_UNLOCATED);
    finding.add_notes(ValidUtf8(absl::StrCat(
        "The step could not be rerun: ", rerun.flaw,
        ". While the weights are finite, the next steps are traced in full. "
        "`nanhound run` traces them all.")));
  } else if (rerun.collective != kNone) {
    finding.set_kind(pb::KIND_BAD_INPUT);
    finding.set_received(true);
    entry = rerun.collective;
  } else {
    finding.set_kind(pb::KIND_TRANSIENT);
    finding.add_notes(
        "The step was run again on the same inputs, and was finite. Suspect a "
        "race between streams or threads, uninitialised memory, or code that "
        "writes tensors with no op, such as NumPy or an extension. If it "
        "recurs on this device alone, suspect the hardware.");
  }
  const OpContext context = entry == kNone ? check.context : log[entry].context;
  *finding.mutable_site() = FullSite(context);
  for (pb::Frame& frame : SiteTable::Get().Frames(context.own.stack)) {
    SiteTable::Get().AddText(&frame);
    *finding.add_stack() = std::move(frame);
  }
  finding.set_step(step);
  finding.set_dtype(DtypeName(check.dtype));
  finding.set_device(check.device.str());
  pb::Damage& damage = *finding.mutable_damage();
  damage.set_type(check.role.type);
  damage.set_gradient(check.role.gradient);
  damage.set_step(step);
  damage.set_name(SiteTable::Get().Name(check.role.name));
  *damage.mutable_site() = FullSite(check.context);
  *damage.mutable_census() = ToProto(check.census);
  // Outputs are no damage yet in a program that may go on to train.
  if (check.role.type == pb::Damage::MODULE_OUTPUT && !rerun.flaw.empty()) {
    finding.set_severity(pb::WARNING);
  }
  tracer->Save({std::move(finding)}, SiteTable::Get().SiteKey(context));
}

}  // namespace nanhound
