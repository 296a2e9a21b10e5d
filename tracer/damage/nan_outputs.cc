#include "tracer/damage/nan_outputs.h"

#include <utility>

#include "absl/algorithm/container.h"
#include "tracer/site/site_table.h"

namespace nanhound {
namespace {

constexpr size_t kMaxOrigins = 4;
constexpr size_t kMaxOutputsFollowed = 16;
constexpr size_t kMaxPartsKnown = 256;

enum class Use : uint8_t { kNeither, kLeavesOut, kUses };

bool HasNan(const Value& value) {
  return value.chains() != nullptr && value.chains()->chains[kNan] != nullptr;
}

// `input` is an output with a NaN, or a part of one.
Use UseOf(const Op& op, const Operand& input) {
  const Value& value = *input.value;
  // One model's output is checked again as another's.
  if (value.unknown || op.check.type == pb::Damage::MODULE_OUTPUT)
    return Use::kNeither;
  if (!HasNan(value)) return Use::kLeavesOut;
  if (op.kind() == nullptr || op.outputs.empty()) return Use::kUses;
  const bool selects =
      op.kind()->discards && absl::c_all_of(op.outputs, [](const Operand& out) {
        return out.value->is_float && !out.value->unknown &&
               !HasNan(*out.value);
      });
  // nan_to_num() hides a NaN wherever it is, and so does not know it for
  // padding.
  if (selects && !op.kind()->scrubs) return Use::kLeavesOut;
  // A test of the padding alone shows that the program knows where that is.
  const bool tests_padding =
      op.outputs[0].dtype == at::kBool &&
      value.census.nan == static_cast<uint64_t>(value.region.elements());
  return tests_padding ? Use::kNeither : Use::kUses;
}

}  // namespace

void NanOutputs::Add(const Operand& output, uint64_t site,
                     absl::FunctionRef<Report()> prepare) {
  const size_t origin =
      absl::c_find_if(origins_,
                      [&](const Origin& o) { return o.report.site == site; }) -
      origins_.begin();
  if (origin == kMaxOrigins) {
    origins_.back().is_no_padding = true;  // There are too many sites.
    return;
  }
  if (origin == origins_.size()) origins_.push_back({prepare()});
  const Region& region = output.value->region;
  const int64_t rest =
      region.elements() - static_cast<int64_t>(output.value->census.nan);
  origins_[origin].is_no_padding |= rest == 0;
  if (latest_.size() == kMaxOutputsFollowed) latest_.pop_front();
  latest_.push_back({output.storage, region, origin, rest});
}

// A part counts once, however often it is read.
void NanOutputs::TakePart(Output& output, const Region& part) {
  int64_t known = 0;
  for (const Region& taken : output.taken)
    known += taken.Overlaps(part) ? taken.elements() : 0;
  if (known >= part.elements()) return;
  output.elements_to_take -= part.elements() - known;
  std::erase_if(output.taken,
                [&](const Region& taken) { return taken.Overlaps(part); });
  if (output.taken.size() == kMaxPartsKnown)
    output.taken.erase(output.taken.begin());
  output.taken.push_back(part);
}

void NanOutputs::Follow(const Op& op) {
  if (origins_.empty()) return;
  // The program may also read the NaN from another tensor.
  if (op.check.type == pb::Damage::ESCAPE && !op.inputs.empty() &&
      op.inputs[0].value && HasNan(*op.inputs[0].value)) {
    const uint64_t site = SiteTable::Get().SiteKey(
        op.inputs[0].value->chains()->chains[kNan]->birth->context);
    for (Origin& origin : origins_) origin.used |= origin.report.site == site;
  }
  for (Output& output : latest_) {
    for (const Operand& input : op.inputs) {
      if (!input.value || input.storage != output.storage ||
          !input.value->region.Overlaps(output.region)) {
        continue;
      }
      const Use use = UseOf(op, input);
      if (use == Use::kLeavesOut) {
        // A look at one good row says nothing about the others.
        if (HasNan(*input.value)) {
          output.elements_to_take -= op.outputs[0].value->region.elements();
        } else {
          TakePart(output, input.value->region);
        }
        origins_[output.origin].left_out |= output.elements_to_take <= 0;
      }
      origins_[output.origin].used |= use == Use::kUses;
    }
  }
}

bool NanOutputs::TakeOverRead(uint64_t site) {
  for (Origin& origin : origins_) {
    if (origin.report.site == site) return origin.read = true;
  }
  return false;
}

void NanOutputs::ForgetIfUnused() {
  if (absl::c_any_of(origins_,
                     [](const Origin& o) { return o.used || o.read; }))
    return;
  origins_.clear();
  latest_.clear();
}

std::vector<Report> NanOutputs::Take(bool is_damage) {
  latest_.clear();
  std::vector<Report> reports;
  for (Origin& origin : std::exchange(origins_, {})) {
    if (origin.left_out && !origin.used && !origin.is_no_padding) continue;
    if (!is_damage || !reports.empty()) {
      if (!origin.read) continue;
      origin.report.draft.finding.set_severity(pb::WARNING);
    }
    reports.push_back(std::move(origin.report));
  }
  return reports;
}

}  // namespace nanhound
