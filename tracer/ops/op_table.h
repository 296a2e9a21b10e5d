// An op's schema does not say all that the tracer and replay need to know: some
// ops write arguments that it calls constant, some assert on the device, some
// are sure to pass a NaN on. Those facts stand in one table, in op_table.cc,
// with one row for each op. This header says what a row can claim.
//
// To teach nanhound an op, add its row there. An op with no row is taken at its
// schema's word. tests/tracer/ops/check_op_table.py tries the rows' claims on
// real calls. Other code asks OpInfo, which joins the row to the schema.
#ifndef NANHOUND_TRACER_OPS_OP_TABLE_H_
#define NANHOUND_TRACER_OPS_OP_TABLE_H_

#include <array>
#include <cstdint>
#include <initializer_list>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace nanhound {

enum class OpFact {
  // What sort of op it is, where the schema misleads. See OpInfo::Type.
  kAllocates,      // It hands out memory that no op wrote.
  kHandsIn,        // That memory holds the program's data, as from a list.
  kOnlyMetadata,   // It writes no element.
  kOnlyChecks,     // It returns nothing, but raises or asserts on bad values.
  kCallsOtherOps,  // All its work is done by ops, so trace those in its place.
  kCollective,     // It reads `input*`, writes `output*`, and else does both.

  // What it reads and writes. See also OpRow::hidden_writes.
  kOverwrites,            // In place, it does not read its first argument.
  kTakesOnlyShape,        // It never reads its first argument's elements.
  kSkipsSelfAtBetaZero,   // As BLAS does.
  kWritesOnlyInTraining,  // Unless `training` or `train`, it writes only `out`.
  kOnlySends,             // A collective that writes nothing.
  kReducesInPlace,    // A collective that combines each tensor with its peers'.
  kOnlySynchronises,  // One that hands out what ranks mostly have already.
  kReadsIndexedRows,  // It reads no other part of the table. See Indexing.
  kWritesIndexedRows,  // In place, it touches no other part of the table.
  // All results but the first are scratch for its backward op. Kernels leave
  // parts of them unwritten, or pad them with infinities.
  kReturnsScratch,
  kParallelLists,  // As in a _foreach_ op, each position stands apart.
  kMixesElements,  // Its _foreach_ form is not pointwise.

  // What it does with non-finite values. See also OpRow::passes_on.
  kCopies,       // Its output is its input, perhaps in another dtype.
  kRearranges,   // Each element of its output is one of an input, or a filler.
  kKeepsFinite,  // Its output is finite wherever its one input is.
  kDiscards,     // An element that it drops does not affect its result.
  kTakesMasks,   // It treats -inf as it would any huge negative number.
  kAdds,         // It never changes the sign of an infinity that is a mask.
  kHasPoles,     // It can be infinite without overflowing, as 1 / 0 is.
  kGrowsFast,    // It can overflow fp64 on inputs that fit fp32.
  kFactorises,   // Its integer `info` result says whether it failed.
  kAverages,     // With nothing to count, it gives 0 / 0.
  kScrubs,       // It replaces them with numbers.
  kTestsForThem,
  kCompares,
  kReadsOut,  // It hands the program a number that depends on the elements.

  // When its GPU kernel asserts, which destroys the context.
  kAssertsOnIndices,  // If one is out of bounds. It needs OpRow::indexing.
  kAssertsOnValues,   // On floats, such as probabilities: a NaN is enough.
  kMayAssert,         // On something else.

  // Running it again.
  kNoSideEffects,  // It changes only tensors and the generator.
  kRepeatable,     // It gives the same bits. Pointwise ops need not say so.
  kHalfOnly,       // It has kernels only for fp16 and bf16.
  kTrustsDtype,    // It would read the bytes of any other dtype as fp16.
  // It reads a byte buffer that its forward op laid out for one dtype, so it
  // cannot run in another.
  kReadsWorkspace,
  kReturnsDropoutMask,  // Its second result is all that it drew.

  // Landmarks of a training step.
  kSeedsBackward,  // backward() makes the gradient of the loss with it.
  // If its result is sparse, that holds only its first argument's elements, or
  // shares of them, unless it is given weights.
  kSpreads,
  kUnscales,      // GradScaler's check of the gradients.
  kUpdatesScale,  // GradScaler's last op of a step.

  kNotInOldestTorch,  // torch 2.11 has no such op.
};

class OpFactSet {
 public:
  constexpr OpFactSet() = default;
  constexpr OpFactSet(std::initializer_list<OpFact> facts) {
    for (const OpFact fact : facts) bits_ |= Bit(fact);
  }

  constexpr bool Has(OpFact fact) const { return (bits_ & Bit(fact)) != 0; }
  constexpr void Add(OpFactSet other) { bits_ |= other.bits_; }

 private:
  static constexpr uint64_t Bit(OpFact fact) {
    return uint64_t{1} << static_cast<int>(fact);
  }

  uint64_t bits_ = 0;
};

// How an op indexes its first argument, the table.
enum class Indexing {
  kNone,
  kByRow,             // (table, indices)
  kByRowWrapping,     // The same, where -1 is the last.
  kByClass,           // (scores, targets), along the dimension of the classes
  kAlongDim,          // (table, dim, indices)
  kAlongDimWrapping,  // The same, where -1 is the last.
  kFlat,              // (table, indices), as if the table had one dimension
  kByList,            // (table, [indices or mask or None, ...])
};

// The calls in which OpRow::passes_on holds. witness_rules.cc has the tests.
enum class PassesWhen {
  kAlways,
  kBothTermsCount,
  kExponentIsPositive,
  kDropoutKeepsSome,
  kEveryWindowHoldsAPixel,
};

// The portable op that replay runs in place of one that needs a GPU.
enum class PortableOp {
  kNone,
  kAttention,
  kBatchNorm,
  kBatchNormBackward,
  kConvolution,
  kScaledProduct,  // It also stands in where the matrices are wider than fp8.
};

// The values of one argument at which the op and its gradient are finite.
// Replay tries remedies that keep the argument there.
enum class Domain {
  kAny,
  kPositive,
  kNonZero,
  kAboveMinusOne,
  kAboveOne,
  kWithinOne,    // Between -1 and 1.
  kProbability,  // Between 0 and 1.
  kExponent,     // Not much above 0.
};

// Along which dimensions a part of the op's result follows from the same part
// of its arguments, so that a slice can hold only some samples. See
// dim_labels.h.
enum class Separable {
  kOnlyIfPointwise,
  kByElement,        // All, with broadcasting. A scalar result sums over them.
  kExceptAlongDim,   // All but those that its `dim` argument names.
  kReducesAlongDim,  // The same, and a part of `dim` gives a partial result.
  kAsMatrixProduct,
  kAsLookup,               // Those of the indices, and the table's other ones.
  kBySample,               // The first, of all but `weight` and `bias`.
  kBySampleInFirstResult,  // The same; its other results sum over the samples.
  kAsBatchNorm,            // The same, but in training the samples interact.
  kByLeadingDims,          // Those before `normalized_shape` or `pad` begins.
  kAsAttention,            // The first, of all that have three or more.
};

// What the history of a run can read off a call of the op.
enum class Reveals {
  kNothing,
  kScores,          // Its result may be attention's logits.
  kLargestLogit,    // Its input is, if it has as many elements as those.
  kLogSumOfScores,  // Its second result is the logsumexp of attention's logits.
  kLogSumOfLogits,  // Its result is its input, less the logsumexp along `dim`.
  kInverseDenominator,  // Its third result is one, or its last if it has fewer.
  kTerms,               // Its input may hold each sample's loss.
};

struct OpRow {
  // The op's stem: "add" stands for all overloads of aten::add, aten::add_ and
  // their _foreach_ forms. Outside aten it keeps its namespace. "c10d::*" adds
  // its facts to those of every op in that namespace.
  absl::string_view name;
  OpFactSet facts;
  // The arguments that it writes though its schema does not say so.
  std::array<absl::string_view, 2> hidden_writes;
  Indexing indexing = Indexing::kNone;
  // Bit i is set if one non-finite element in argument i is sure to make the
  // first float output non-finite. A wrong bit hides faults: see WitnessRule.
  uint32_t passes_on = 0;
  PassesWhen when = PassesWhen::kAlways;
  PortableOp stand_in = PortableOp::kNone;
  Domain domain = Domain::kAny;
  int domain_argument = 0;
  Separable separable = Separable::kOnlyIfPointwise;
  Reveals reveals = Reveals::kNothing;
};

// The table, which lives as long as the process.
absl::Span<const OpRow> OpRows();

// The row of a stem, or an empty one, with the facts of its namespace.
// Thread-safe.
OpRow RowOf(absl::string_view stem);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_OPS_OP_TABLE_H_
