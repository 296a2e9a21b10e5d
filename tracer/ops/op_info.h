// What an op reads, writes and draws, from its schema and its row in the table
// of ops. A fact about one op belongs in that table, op_table.cc, not here.
#ifndef NANHOUND_TRACER_OPS_OP_INFO_H_
#define NANHOUND_TRACER_OPS_OP_INFO_H_

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/string_view.h"
#include "tracer/ops/op_table.h"

namespace c10 {
class OperatorHandle;
}

namespace nanhound {

using Stack = std::vector<c10::IValue>;
using Arguments = c10::ArrayRef<c10::IValue>;

// What an op does with a tensor argument. With neither, it takes only the
// shape, as zeros_like does.
struct Access {
  bool reads = true;
  bool writes = false;
};

// An op that touches only the part of a table that an index selects.
// IndexBoundsOf() gives the indices of a call, and the dimension of each.
struct IndexedRows {
  size_t table = 0;  // Both are positions among the arguments.
  size_t index = 0;
  bool writes = false;  // It may also read what it writes, as index_add_ does.
};

// One overload of an op. Immutable, and valid after the op is unregistered.
class OpInfo {
 public:
  enum class Type {
    kCompute,
    kView,        // Writes no element: views, metadata, queries.
    kAllocation,  // Hands out memory that no op wrote: empty, from_numpy.
    kComposite,   // Only calls other ops, which must be traced in its place.
    kCollective,  // Moves data between processes, perhaps after it returns.
  };

  explicit OpInfo(const c10::OperatorHandle& op);

  const c10::FunctionSchema& schema() const { return schema_; }
  const std::string& name() const { return schema_.name(); }
  // "add" for aten::add and aten::add_, and for aten::_foreach_add_ as well.
  // Outside aten, the name keeps its namespace.
  absl::string_view stem() const { return stem_; }
  const OpRow& row() const { return row_; }
  bool Has(OpFact fact) const { return row_.facts.Has(fact); }
  Type type() const { return type_; }
  bool is_aten() const { return is_aten_; }
  bool is_pointwise() const { return is_pointwise_; }
  // Its lists are parallel, and each position is an op of its own.
  bool is_foreach() const { return is_foreach_; }
  bool may_write() const { return may_write_; }
  // See OpFact::kReturnsScratch.
  bool has_scratch() const { return has_scratch_; }
  // Whether its float arguments can be given another dtype than they had.
  bool can_change_dtype() const {
    return !Has(OpFact::kHalfOnly) && !Has(OpFact::kReadsWorkspace);
  }
  const std::optional<IndexedRows>& indexed_rows() const {
    return indexed_rows_;
  }

  // These hold for one call. `arguments` are all of the op's, in order.
  Access AccessTo(size_t argument, Arguments arguments) const {
    return access_varies_ ? VaryingAccessTo(argument, arguments)
                          : access_[argument];
  }
  bool IsRandom(Arguments arguments) const {
    return is_seeded_ && Draws(arguments);
  }

  // The position of the argument with this name.
  std::optional<size_t> Find(absl::string_view argument) const;

  // Runs it below autograd and autocast. Throws what the op throws.
  void Call(Stack* stack) const;

 private:
  Access UsualAccessTo(size_t argument) const;
  Access VaryingAccessTo(size_t argument, Arguments arguments) const;
  bool Draws(Arguments arguments) const;

  c10::FunctionSchema schema_;
  std::string stem_;
  OpRow row_;
  std::optional<IndexedRows> indexed_rows_;
  std::optional<size_t> training_;
  std::optional<size_t> beta_;
  std::optional<size_t> dropout_;
  // What is read at every call lies together, and next to OpTraits's.
  std::vector<Access> access_;
  Type type_;
  bool is_aten_;
  bool is_pointwise_ = false;
  bool is_foreach_ = false;
  bool is_seeded_;
  bool may_write_ = false;
  bool has_scratch_ = false;
  bool access_varies_ = false;
};

// Whether a trace counts it as a tensor, rather than as None or a number.
inline bool IsRealTensor(const at::Tensor& tensor) {
  return tensor.defined() && !tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

// Calls `visit(tensor, position)` for each real tensor in `value`. The position
// is -1 outside a list.
template <typename Visit>
void ForEachTensor(const c10::IValue& value, Visit&& visit) {
  if (value.isTensor()) {
    if (IsRealTensor(value.toTensor())) visit(value.toTensor(), -1);
  } else if (value.isList()) {
    int position = 0;
    for (const c10::IValue& item : value.toListRef()) {
      if (item.isTensor()) {
        if (IsRealTensor(item.toTensor())) visit(item.toTensor(), position);
      } else if (item.isList()) {
        for (const c10::IValue& inner : item.toListRef()) {
          if (inner.isTensor() && IsRealTensor(inner.toTensor())) {
            visit(inner.toTensor(), position);
          }
        }
      } else if (!item.isNone()) {
        return;
      }
      ++position;
    }
  }
}

// The real tensors of `values`, in the order that pb::Output::index counts.
std::vector<at::Tensor> TensorsOf(Arguments values);

// A copy of `value` with each real tensor replaced.
c10::IValue MapTensors(const c10::IValue& value,
                       absl::FunctionRef<at::Tensor(const at::Tensor&)> map);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_OPS_OP_INFO_H_
