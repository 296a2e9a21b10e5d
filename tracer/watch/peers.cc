#include "tracer/watch/peers.h"

#include <atomic>

#include "absl/strings/str_cat.h"

namespace nanhound {
namespace {

std::atomic<PeerVote> peer_vote = nullptr;

bool IsCollective(const LogEntry& entry) {
  return entry.type == LogEntry::Type::kOp &&
         entry.context.own.op->info.type() == OpInfo::Type::kCollective;
}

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

bool NeedsPeers(const StepLog& log) {
  for (uint32_t i = 0; i < log.size(); ++i) {
    if (IsCollective(log[i]) && !CanLeaveOut(log[i])) return true;
  }
  return false;
}

bool PeersRerunToo(const StepLog& log, int64_t step) {
  const PeerVote vote = peer_vote;
  if (!NeedsPeers(log) || vote == nullptr) return false;
  int collectives = 0;
  for (uint32_t i = 0; i < log.size(); ++i)
    collectives += IsCollective(log[i]) ? 1 : 0;
  const char* answer =
      vote(absl::StrCat("rerun/", step, "/", collectives).c_str());
  return answer != nullptr && absl::string_view(answer) == "yes";
}

}  // namespace nanhound
