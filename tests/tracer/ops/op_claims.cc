// A library for check_op_table.py. What the table claims of an op can depend on
// the call, so for each op it registers a twin that takes the same arguments
// and returns the claims as JSON.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"
#include "tracer/ops/op_traits.h"

namespace nanhound {
namespace {

using Json = nlohmann::json;

// One near each end.
std::vector<double> ValuesIn(Domain domain) {
  switch (domain) {
    case Domain::kAny:
      break;
    case Domain::kPositive:
      return {0.25, 2};
    case Domain::kNonZero:
      return {-2, 2};
    case Domain::kAboveMinusOne:
      return {-0.99, 2};
    case Domain::kAboveOne:
      return {1.01, 2};
    case Domain::kWithinOne:
      return {-0.99, 0.99};
    case Domain::kProbability:
      return {0.01, 0.99};
    case Domain::kExponent:
      return {-5, 5};
  }
  return {};
}

Json ClaimsOf(const OpTraits& op, Arguments arguments) {
  const OpInfo& info = op.info;
  Json claims = {{"stem", std::string{info.stem()}},
                 {"computes", info.type() == OpInfo::Type::kCompute},
                 {"composite", info.type() == OpInfo::Type::kComposite},
                 {"allocates", info.type() == OpInfo::Type::kAllocation},
                 {"random", info.IsRandom(arguments)},
                 {"foreach", info.is_foreach()},
                 {"pointwise", info.is_pointwise()},
                 {"repeatable", op.repeatable},
                 {"moves_data", op.moves_data},
                 {"keeps_finite", op.keeps_finite},
                 {"discards", op.discards},
                 {"takes_masks", info.Has(OpFact::kTakesMasks)},
                 {"domain", ValuesIn(info.row().domain)},
                 {"domain_argument", info.row().domain_argument},
                 {"has_poles", op.has_poles},
                 {"asserts_on_indices", op.asserts == Asserts::kOnIndices},
                 {"indexed_rows", info.indexed_rows().has_value()},
                 {"bounds", Json::array()}};
  const uint32_t passed_on = op.pass_rule.PassedOn(arguments);
  claims["arguments"] = Json::array();
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Access access = info.AccessTo(i, arguments);
    claims["arguments"].push_back(
        {{"reads", access.reads},
         {"writes", access.writes},
         {"passed_on", i < 32 && (passed_on >> i & 1) != 0}});
  }
  for (const IndexBounds& bounds : IndexBoundsOf(info, arguments)) {
    const auto impl = bounds.indices.unsafeGetTensorImpl();
    claims["bounds"].push_back(
        {{"tensor", reinterpret_cast<uintptr_t>(impl)},
         {"low", bounds.low},
         {"high", bounds.high},
         {"ignored", bounds.ignored ? Json(*bounds.ignored) : Json()},
         {"dim", bounds.dim ? Json(*bounds.dim) : Json()}});
  }
  return claims;
}

class Twin : public c10::OperatorKernel {
 public:
  explicit Twin(const c10::OperatorHandle& op) : op_(op) {}

  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet,
                  Stack* stack) const {
    *stack = {ClaimsOf(op_, *stack).dump()};
  }

 private:
  OpTraits op_;
};

// Returns the twin's name in torch.ops.op_claims.
std::string DefineTwin(const std::string& name, const std::string& overload) {
  static auto& library = *new torch::Library(
      torch::Library::FRAGMENT, "op_claims", std::nullopt, __FILE__, __LINE__);
  static int twins = 0;
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(
      name.c_str(), overload.c_str());
  std::string twin = absl::StrCat("twin_", ++twins);
  c10::FunctionSchema schema(twin, "", op.schema().arguments(),
                             {c10::Argument("", c10::StringType::get())});
  schema.setAliasAnalysis(c10::AliasAnalysisKind::FROM_SCHEMA);
  library.def(std::move(schema));
  library.impl(twin.c_str(), torch::CppFunction::makeFromBoxedFunctor(
                                 std::make_unique<Twin>(op)));
  return twin;
}

std::string Rows() {
  Json rows;
  for (const OpRow& row : OpRows()) {
    Json hidden = Json::array();
    for (const absl::string_view name : row.hidden_writes) {
      if (!name.empty()) hidden.push_back(std::string{name});
    }
    rows.push_back({{"name", std::string{row.name}},
                    {"hidden_writes", hidden},
                    {"new", row.facts.Has(OpFact::kNotInOldestTorch)}});
  }
  return rows.dump();
}

TORCH_LIBRARY_FRAGMENT(op_claims, library) {
  library.def("define_twin", DefineTwin);
  library.def("rows", Rows);
}

}  // namespace
}  // namespace nanhound
