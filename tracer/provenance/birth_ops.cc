#include "tracer/provenance/birth_ops.h"

#include <algorithm>
#include <map>
#include <utility>

#include "tracer/site/site_table.h"

namespace nanhound {
namespace {

constexpr size_t kMaxBirths = 64;
constexpr size_t kMaxPerSite = 4;
constexpr size_t kMaxPerSiteAndReview = 2;
constexpr size_t kMaxOps = 2048;
// A habitual birth comes every step, so it has to be cheap.
constexpr size_t kMaxOpsIfHabitual = 64;

size_t MostOps(const Birth& birth) {
  return birth.habitual ? kMaxOpsIfHabitual : kMaxOps;
}

// The latest ancestors first, as far as the window has them.
std::vector<Shared<Op>> Ancestors(const Op& origin, size_t most_ops,
                                  int64_t most_bytes) {
  std::map<uint64_t, Shared<Op>> frontier;
  const auto add_producers = [&](const Op& op) {
    for (const Operand& input : op.inputs) {
      if (!input.value || !input.value->is_float) continue;
      ForEachWrite(*input.value, [&](const Value& write) {
        Shared<Op> producer = write.producer.lock();
        if (producer && write.step >= origin.context.step) {
          frontier.try_emplace(producer->sequence, producer);
        }
      });
    }
  };
  std::vector<Shared<Op>> ancestors;
  add_producers(origin);
  while (!frontier.empty() && ancestors.size() < most_ops && most_bytes > 0) {
    ancestors.push_back(frontier.extract(std::prev(frontier.end())).mapped());
    most_bytes -= ancestors.back()->written_bytes;
    add_producers(*ancestors.back());
  }
  return ancestors;
}

}  // namespace

void BirthOpsStore::Open(const std::shared_ptr<Birth>& birth,
                         const Shared<Op>& origin) {
  const uint64_t site = SiteTable::Get().SiteKey(birth->context);
  birth->habitual = harmless_sites_.contains(site);
  std::vector<size_t> same_site;
  size_t recent = 0;
  for (size_t i = 0; i < held_.size(); ++i) {
    if (held_[i]->site != site) continue;
    same_site.push_back(i);
    recent += held_[i]->review == reviews_ ? 1 : 0;
  }
  // Of a site's births, the earliest take the blame.
  if (recent >= kMaxPerSiteAndReview) return;
  if (same_site.size() >= kMaxPerSite) Release(same_site[1]);
  if (held_.size() >= kMaxBirths) ReleaseOne();

  auto evidence = std::make_shared<BirthOps>(BirthOps{
      .birth = birth, .site = site, .review = reviews_, .origin = origin});
  if (birth->entry == ValueSource::kComputed) {
    evidence->ancestors = Ancestors(*origin, MostOps(*birth), slice_bytes_);
  }
  birth->evidence = evidence;
  held_.push_back(std::move(evidence));
}

void BirthOpsStore::AddDescendant(const Birth& birth,
                                  const OutputRef& descendant) {
  const std::shared_ptr<BirthOps> evidence = birth.evidence.lock();
  if (!evidence || evidence->descendant_bytes > slice_bytes_ ||
      evidence->descendants.size() >= MostOps(birth)) {
    return;
  }
  evidence->descendant_bytes += descendant.op->written_bytes;
  evidence->descendants.push_back(descendant);
}

void BirthOpsStore::Review(const absl::flat_hash_set<const Birth*>& live) {
  ++reviews_;
  for (size_t i = 0; i < held_.size();) {
    if (!live.contains(held_[i]->birth.get())) {
      Release(i);
      continue;
    }
    // It has outlived a whole step, and may well live for ever.
    if (held_[i]->review + 2 == reviews_) NoteHarmless(*held_[i]);
    ++i;
  }
}

bool BirthOpsStore::ReleaseOne() {
  if (held_.empty()) return false;
  // Old births that are still alive have had their chance to do damage. Among
  // new ones, the latest are the likeliest to be mere consequences.
  const auto worth = [&](const std::shared_ptr<BirthOps>& evidence) {
    const Birth& birth = *evidence->birth;
    return std::tuple(!birth.damaging, !birth.habitual,
                      evidence->review == reviews_, ~birth.serial);
  };
  Release(std::min_element(held_.begin(), held_.end(),
                           [&](const auto& a, const auto& b) {
                             return worth(a) < worth(b);
                           }) -
          held_.begin());
  return true;
}

void BirthOpsStore::Release(size_t index) {
  const std::shared_ptr<BirthOps> evidence = std::move(held_[index]);
  held_.erase(held_.begin() + index);
  NoteHarmless(*evidence);
}

void BirthOpsStore::NoteHarmless(BirthOps& evidence) {
  if (evidence.birth->damaging) return;
  if (evidence.review < reviews_) harmless_sites_.insert(evidence.site);
  on_harmless_(evidence);
  evidence.vanished_chain = nullptr;
}

}  // namespace nanhound
