// How births travel along chains. This is plain host code over censuses: it
// knows no tensors, and nothing in it is thread-safe.
#ifndef NANHOUND_TRACER_TAPE_TAINT_H_
#define NANHOUND_TRACER_TAPE_TAINT_H_

#include <array>
#include <cstdint>
#include <memory>
#include <optional>

#include "absl/functional/function_ref.h"
#include "kernels/scanner.h"
#include "tracer/base/pool.h"
#include "tracer/ops/op_traits.h"
#include "tracer/site/op_context.h"

namespace nanhound {

struct BirthOps;
struct Op;

// The classes that are tracked apart. kInteger is a cast from any of the rest.
enum NonFiniteClass : uint8_t { kNan, kPosInf, kNegInf, kInteger, kClassCount };

// How a value came to be.
enum class ValueSource : uint8_t {
  kComputed,
  kUnseen,  // First met as an op's input, or pieced together from other values.
  kUninitialised,
  kHandedIn,  // From NumPy or Python numbers.
  kReceived,  // From a collective.
  kNotRerun,  // From an op that a rerun of the step had to leave out.
};

// How much blame a birth can take, least first.
enum class Strength : uint8_t {
  kConstant,  // Written on purpose, like a mask's -inf.
  kFlipped,   // A constant infinity whose sign an op changed.
  kReal,
};

struct Birth {
  bool by_triton() const {
    return entry == ValueSource::kComputed && context.own.op->is_triton;
  }
  bool infinite() const { return born != kNan; }

  uint64_t serial = 0;  // Rises with time.
  Strength strength = Strength::kReal;
  ValueSource entry = ValueSource::kComputed;
  NonFiniteClass born =
      kNan;               // Of several that were born together, an infinity.
  bool habitual = false;  // Its site has given birth harmlessly before.
  bool scaled = false;    // It may be a loss scaler's probing.
  bool damaging = false;  // Or it would be, had the program not survived it.
  bool in_gradients = false;  // It has come out of a backward pass.
  OpContext context;
  Census census;
  int16_t dtype = 0;
  std::optional<OpContext> constant;  // The constant that it was made from.
  bool from_missing_value = false;    // That is a NaN which the loss left out.
  // The op that gave birth, and which output. If the value was not computed:
  // the first op to read it, and which input.
  Weak<Op> op;
  size_t operand = 0;
  std::weak_ptr<BirthOps> evidence;
};

// One op of a chain.
struct Hop {
  OpContext context;
  Census census;
  bool integer = false;
  bool promoted = false;
};

// The end of a chain. A chain of any length takes bounded memory: only its
// first hops, and those where its classes change, stay linked.
struct Link {
  std::shared_ptr<Birth> birth;
  std::shared_ptr<const Link> parent;
  Hop hop;
  uint64_t left_out = 0;  // Hops between the parent and this one.
  uint16_t depth = 0;
  bool lasting = true;
  bool always_promoted = false;
};

using Chain = std::shared_ptr<const Link>;

inline bool IsReal(const Chain& chain) {
  return chain && chain->birth->strength == Strength::kReal;
}

// For each class that a value holds, the chain most to blame for it.
struct Taint {
  void Merge(const Taint& other);
  // The one most to blame; null if the value is clean.
  Chain Worst() const;
  bool Carries(const Birth* birth) const;

  std::array<Chain, kClassCount> chains;
};

bool Holds(const Census& census, NonFiniteClass of);

// Of two chains, either of which may be null, the one more to blame: the
// stronger, then the one that may be a scaler's probing, then the one from a
// site not known to be harmless, then the older.
const Chain& Worse(const Chain& a, const Chain& b);

Chain Begin(std::shared_ptr<Birth> birth, const Hop& hop);
Chain Extend(const Chain& chain, const Hop& hop);

struct OpFacts {
  Census constants;  // Its non-finite scalar arguments.
  // It is how masks are applied, so a mask does not account for the opposite
  // infinity in its output.
  bool adds = false;
  // Its infinities and its NaNs have different causes, and a guard may catch
  // only one of the two.
  bool has_poles = false;
};

// Makes a birth at the op; `from` is the constant that it was made from, if
// any.
using NewBirth = absl::FunctionRef<std::shared_ptr<Birth>(
    Strength strength, NonFiniteClass born, const Chain& from)>;

// The taint of a float output whose census is in `hop`, given the merged taint
// of the inputs that it was computed from.
Taint Propagate(const Taint& inputs, const OpFacts& op, const Hop& hop,
                NewBirth new_birth);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_TAPE_TAINT_H_
