#include "replay/candidate.h"

#include <optional>

#include "absl/strings/str_cat.h"
#include "proto/base/text.h"
#include "proto/names.h"
#include "proto/print/phrases.h"

namespace nanhound::replay {
namespace {

bool SameFrame(const pb::Frame& a, const pb::Frame& b) {
  return a.line() == b.line() && a.file() == b.file();
}

}  // namespace

std::string AtLine(const pb::Site& site) {
  if (site.frame().user()) return "At " + Place(site.frame());
  if (!IsInTorch(site)) return "At " + FullPlace(site);
  const std::string line = Place(site.source());
  return absl::StrCat(
      "At ", line.empty() ? "the call of torch" : line,
      site.module().empty() ? "" : ", in module " + Printable(site.module()));
}

bool SameLine(const pb::Site& a, const pb::Site& b) {
  // A line of torch serves many callers, of which the user edits one.
  return SameFrame(a.frame(), b.frame()) &&
         (!IsInTorch(a) || SameFrame(a.source(), b.source())) &&
         ForwardStem(a) == ForwardStem(b);
}

bool UserCanReach(const Evidence& evidence, Use use) {
  const pb::Op& op = evidence.op(use.op);
  if (!IsInTorch(op.site())) return true;
  if (op.site().phase() == pb::OPTIMIZER) return false;
  const std::optional<int> producer =
      evidence.flow.Producer(use.op, op.arguments(use.argument).tensor());
  if (!producer) return true;
  const pb::Site& made = evidence.op(*producer).site();
  return !IsInTorch(made) || !SameFrame(made.source(), op.site().source());
}

std::vector<Use> UsesOnLine(const Evidence& evidence, Use use) {
  const pb::Op& model = evidence.op(use.op);
  const pb::Argument& wanted = model.arguments(use.argument);
  std::vector<Use> uses;
  for (int index = 0; index < evidence.slice.slice().ops_size(); ++index) {
    const pb::Op& op = evidence.op(index);
    if (index == use.op ||
        (op.site().forward_op().empty() && SameLine(op.site(), model.site()) &&
         use.argument < op.arguments_size() &&
         op.arguments(use.argument).value_case() == wanted.value_case() &&
         op.arguments(use.argument).real() == wanted.real())) {
      uses.push_back({index, use.argument});
    }
  }
  return uses;
}

}  // namespace nanhound::replay
