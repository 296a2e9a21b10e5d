// `nanhound run --fix` must run a fix's sites in fp32 in a program that nobody
// has edited. This decides which ops those are, and hands them to Promoter.
#ifndef NANHOUND_TRACER_FIX_APPLIER_H_
#define NANHOUND_TRACER_FIX_APPLIER_H_

#include <atomic>
#include <cstdint>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/synchronization/mutex.h"
#include "proto/options.pb.h"
#include "tracer/ops/promoter.h"
#include "tracer/site/op_context.h"

namespace nanhound {

// It keeps no reference to the fix. Thread-safe.
class FixApplier {
 public:
  explicit FixApplier(const pb::Fix& fix);

  // Whether the op is at one of the sites, or updates in place what one wrote.
  bool Promotes(const OpContext& context, Arguments arguments);

  // Runs such an op on the top of `stack`, and says whether it ran in fp32.
  bool Run(const OpInfo& op, Stack* stack, Promoter::Call call);

  uint64_t promoted_ops() const { return promoted_ops_; }

 private:
  const bool everything_;
  absl::flat_hash_set<std::string> keys_;
  Promoter promoter_;
  std::atomic<uint64_t> promoted_ops_ = 0;
  absl::Mutex mutex_;
  // By SiteTable::SiteKey().
  absl::flat_hash_map<uint64_t, bool> decided_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_FIX_APPLIER_H_
