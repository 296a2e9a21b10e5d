#include "tracer/fix_applier.h"

#include <c10/core/impl/LocalDispatchKeySet.h>

#include <iterator>

#include "proto/io/fix.h"
#include "tracer/ops/op_traits.h"
#include "tracer/site/site_table.h"

namespace nanhound {

FixApplier::FixApplier(const pb::Fix& fix) : everything_(fix.everything()) {
  for (const pb::Site& site : fix.fp32_sites()) keys_.insert(FixKey(site));
}

bool FixApplier::Promotes(const OpContext& context, Arguments arguments) {
  if (everything_) return true;
  const uint64_t site = SiteTable::Get().SiteKey(context);
  {
    const absl::MutexLock lock(&mutex_);
    const auto [entry, added] = decided_.try_emplace(site);
    if (added) {
      entry->second = keys_.contains(FixKey(SiteTable::Get().SiteOf(context)));
    }
    if (entry->second) return true;
  }
  return promoter_.UpdatesShadow(context.own.op->info, arguments);
}

bool FixApplier::Run(const OpInfo& op, Stack* stack, Promoter::Call call) {
  // Autograd must not record the casts around the op, nor autocast undo them.
  const c10::impl::ExcludeDispatchKeyGuard below(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView |
      c10::autocast_dispatch_keyset);
  const auto first = stack->end() - op.schema().arguments().size();
  Stack own(std::make_move_iterator(first),
            std::make_move_iterator(stack->end()));
  stack->erase(first, stack->end());
  const bool promoted = promoter_.Run(op, &own, call);
  std::move(own.begin(), own.end(), std::back_inserter(*stack));
  promoted_ops_ += promoted ? 1 : 0;
  return promoted;
}

}  // namespace nanhound
