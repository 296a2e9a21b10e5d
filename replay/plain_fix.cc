#include "replay/plain_fix.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "proto/io/fix.h"
#include "proto/slice.h"

namespace nanhound::replay {
namespace {

// Without DistributedDataParallel's wrapper: apply() is called on what it
// wraps.
std::string ModuleOf(const pb::Site& site) {
  absl::string_view name = site.module();
  if (name == "module") return "";
  return std::string(absl::StripPrefix(name, "module."));
}

bool IsWithin(absl::string_view module, absl::string_view outer) {
  return absl::ConsumePrefix(&module, outer) &&
         (module.empty() || module.front() == '.');
}

// Whether the program's own code ran it, and not a backward formula or the
// optimizer.
bool IsForward(const pb::Op& op) {
  return op.site().forward_op().empty() && op.site().phase() != pb::OPTIMIZER;
}

std::vector<const pb::Tensor*> FloatInputs(const pb::Op& op) {
  std::vector<const pb::Tensor*> inputs;
  for (const TensorArgument& argument : TensorArguments(op)) {
    if (absl::StrContains(argument.tensor->dtype(), "float")) {
      inputs.push_back(argument.tensor);
    }
  }
  return inputs;
}

// The inputs of which any one, as float32, makes the op compute in float32.
// An op such as mm has none: it refuses inputs that differ in dtype.
std::vector<const pb::Tensor*> WideningInputs(const pb::Op& op) {
  const bool casts_down = absl::c_any_of(op.arguments(), [](const auto& value) {
    return IsLowDtype(value.dtype());
  });
  if (casts_down) return {};
  std::vector<const pb::Tensor*> inputs = FloatInputs(op);
  if (inputs.size() <= 1) return inputs;
  const auto handle =
      c10::Dispatcher::singleton().findSchema({op.site().op(), op.overload()});
  if (!handle || !handle->hasTag(at::Tag::pointwise)) return {};
  if (!op.outputs().empty() && op.outputs(0).in_place()) return {inputs[0]};
  // Beside a larger tensor, one of no dimensions has no say in the dtype.
  const auto is_number = [](const pb::Tensor* t) { return t->sizes().empty(); };
  if (!absl::c_all_of(inputs, is_number)) std::erase_if(inputs, is_number);
  return inputs;
}

// Only an edit removes a cast to fp8, or an op that takes nothing else: to keep
// its module in float32 would change neither.
bool NeedsFp8(const pb::Op& op) {
  return op.site().op() == "aten::_scaled_mm" ||
         absl::c_any_of(op.arguments(), [](const pb::Argument& argument) {
           return absl::StartsWith(argument.dtype(), "float8");
         });
}

class PlainPlanner {
 public:
  PlainPlanner(const pb::Slice& slice, int first, pb::Fix& fix)
      : slice_(slice), plain_(*fix.mutable_plain()) {
    for (int i = 0; i < fix.fp32_sites_size(); ++i) {
      (i < first ? covered_ : wanted_).insert(FixKey(fix.fp32_sites(i)));
    }
    absl::flat_hash_map<uint32_t, int> writers;
    for (const pb::Op& op : slice.ops()) {
      modules_.insert(ModuleOf(op.site()));
      std::vector<int> feeders;
      for (const pb::Tensor* input : WideningInputs(op)) {
        const auto writer = writers.find(input->storage());
        if (writer != writers.end()) feeders.push_back(writer->second);
      }
      for (const pb::Output& output : op.outputs()) {
        writers[output.tensor().storage()] = static_cast<int>(feeders_.size());
      }
      feeders_.push_back(std::move(feeders));
    }
  }

  // Covers each wanted site that the slice runs, in the order they ran.
  void FollowSlice() {
    for (int index = 0; index < slice_.ops_size(); ++index) {
      const pb::Op& op = slice_.ops(index);
      const std::string key = FixKey(op.site());
      if (op.site().phase() == pb::OPTIMIZER && wanted_.contains(key)) {
        NoteOptimizerDtype(op);
      }
      if (!IsForward(op) || !wanted_.contains(key)) continue;
      met_.insert(key);
      if (!TouchesLowPrecision(op) || IsWide(index)) continue;
      std::string module = ModuleOf(op.site());
      if (!IsLayer(module)) module = FeedingLayer(index).value_or(module);
      Cover(op.site(), NeedsFp8(op) ? "" : module, op.autocast());
    }
  }

  // For a site whose forward op is not in the slice.
  void CoverIfNotMet(const pb::Site& site) {
    if (met_.contains(FixKey(site))) return;
    if (site.phase() == pb::OPTIMIZER) {
      AddEdit(site, /*autocast=*/false, plain_.forward_dtype().empty());
    } else if (!IsKept(ModuleOf(site))) {
      // Turning autocast off does no harm where it is off already.
      Cover(site, ModuleOf(site), !ModuleOf(site).empty());
    }
  }

 private:
  bool IsKept(const std::string& module) const {
    return absl::c_any_of(plain_.fp32_modules(), [&](const std::string& kept) {
      return IsWithin(module, kept);
    });
  }

  // A module with no children, as far as the slice shows.
  bool IsLayer(const std::string& module) const {
    const auto child = modules_.lower_bound(module + ".");
    return !module.empty() &&
           (child == modules_.end() || !IsWithin(*child, module));
  }

  // The op itself and those whose float32 result would reach it, latest first.
  std::vector<int> Upstream(int index) const {
    std::vector<int> ops;
    for (std::set<int> pending = {index}; !pending.empty();) {
      const int op = ops.emplace_back(*pending.rbegin());
      pending.erase(op);
      pending.insert(feeders_[op].begin(), feeders_[op].end());
    }
    return ops;
  }

  // Whether the plan so far makes the op compute in float32.
  bool IsWide(int index) const {
    return absl::c_any_of(Upstream(index), [&](int op) {
      const pb::Site& site = slice_.ops(op).site();
      return IsKept(ModuleOf(site)) || covered_.contains(FixKey(site));
    });
  }

  // The nearest layer whose float32 result would reach the op. To keep it in
  // float32 costs less than to keep the module that holds them both.
  std::optional<std::string> FeedingLayer(int index) const {
    const std::string own = ModuleOf(slice_.ops(index).site());
    for (const int op : Upstream(index)) {
      std::string module = ModuleOf(slice_.ops(op).site());
      if (IsLayer(module) && (own.empty() || IsWithin(module, own))) {
        return module;
      }
    }
    return std::nullopt;
  }

  void Cover(const pb::Site& site, const std::string& module, bool autocast) {
    if (module.empty()) {
      covered_.insert(FixKey(site));
    } else {
      auto& kept = *plain_.mutable_fp32_modules();
      kept.erase(std::remove_if(kept.begin(), kept.end(),
                                [&](const std::string& inner) {
                                  return IsWithin(inner, module);
                                }),
                 kept.end());
      plain_.add_fp32_modules(module);
      plain_.set_autocast(plain_.autocast() || autocast);
    }
    if (module.empty() || ModuleOf(site).empty() || site.frame().user()) {
      AddEdit(site, autocast, module.empty());
    }
  }

  void AddEdit(const pb::Site& site, bool autocast, bool needed) {
    pb::PlainFix::Edit& edit = *plain_.add_edits();
    *edit.mutable_site() = site;
    edit.set_autocast(autocast);
    edit.set_needed(needed);
  }

  void NoteOptimizerDtype(const pb::Op& op) {
    for (const pb::Tensor* input : FloatInputs(op)) {
      if (absl::EndsWith(input->dtype(), "float16")) {
        plain_.set_forward_dtype(input->dtype());
      }
    }
  }

  const pb::Slice& slice_;
  pb::PlainFix& plain_;
  // These three hold FixKey()s.
  absl::flat_hash_set<std::string> wanted_;
  absl::flat_hash_set<std::string> covered_;  // By an edit or an earlier plan.
  absl::flat_hash_set<std::string> met_;
  std::set<std::string> modules_;
  // By op: the ops that wrote its WideningInputs().
  std::vector<std::vector<int>> feeders_;
};

}  // namespace

void PlanPlainFix(const pb::Slice& slice, int first, pb::Fix& fix) {
  PlainPlanner planner(slice, first, fix);
  planner.FollowSlice();
  for (int i = first; i < fix.fp32_sites_size(); ++i) {
    planner.CoverIfNotMet(fix.fp32_sites(i));
  }
}

}  // namespace nanhound::replay
