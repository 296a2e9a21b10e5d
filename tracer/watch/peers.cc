#include "tracer/watch/peers.h"

#include <atomic>

#include "absl/strings/str_cat.h"

namespace nanhound {
namespace {

std::atomic<PeerVote> peer_vote = nullptr;

}  // namespace

void SetPeerVote(PeerVote vote) { peer_vote = vote; }

bool CanLeaveOut(const LogEntry& collective) {
  const OpContext& context = collective.context;
  const OpInfo& info = context.own.op->info;
  if (info.Has(OpFact::kOnlySynchronises)) return true;
  // Inside a module, a sum over the ranks is a part of the model.
  return info.Has(OpFact::kReducesInPlace) &&
         (context.phase == pb::BACKWARD || context.own.module == 0);
}

bool PeersRerunToo(const StepLog& log, int64_t step) {
  int collectives = 0;
  bool needed = false;
  for (uint32_t i = 0; i < log.size(); ++i) {
    if (log[i].type != LogEntry::Type::kOp ||
        log[i].context.own.op->info.type() != OpInfo::Type::kCollective) {
      continue;
    }
    ++collectives;
    needed |= !CanLeaveOut(log[i]);
  }
  const PeerVote vote = peer_vote;
  if (!needed || vote == nullptr) return false;
  const char* answer =
      vote(absl::StrCat("rerun/", step, "/", collectives).c_str());
  return answer != nullptr && absl::string_view(answer) == "yes";
}

}  // namespace nanhound
