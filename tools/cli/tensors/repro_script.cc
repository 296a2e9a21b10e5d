#include "tools/cli/tensors/repro_script.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <set>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/strings/substitute.h"
#include "proto/base/status_macros.h"
#include "proto/dtype.h"
#include "proto/op_safety.h"
#include "proto/print/phrases.h"

namespace nanhound {
namespace {

// How both kinds of script begin.
constexpr char kStart[] = R"("""$0"""

from pathlib import Path

import torch
$1from safetensors.torch import load_file

STORAGES = {$2}  # Their bytes and devices.
SAVED = load_file(Path(__file__).with_name("inputs.safetensors"))


def arguments(tensor, dtype):
    return {
$3    }


def device(kind):
    return "cuda" if kind == "cuda" and torch.cuda.is_available() else "cpu"


def load(in_float32):
    buffers = {}

    def dtype(recorded):
        is_narrow = recorded.is_floating_point and recorded.itemsize < 4
        return torch.float32 if in_float32 and is_narrow else recorded

    def tensor(name, recorded, sizes, strides, offset, storage, conjugate=False, negative=False):
        """Tensors that shared a storage share one again."""
        size, kind = STORAGES[storage]
        wanted = dtype(recorded)
        growth = wanted.itemsize // recorded.itemsize
        if (storage, growth) not in buffers:
            buffers[storage, growth] = torch.empty(size * growth, dtype=torch.uint8, device=device(kind))
        flat = buffers[storage, growth][: size * growth // wanted.itemsize * wanted.itemsize].view(wanted)
        stored = [min(n, 1) if stride == 0 else n for n, stride in zip(sizes, strides, strict=True)]
        if name not in SAVED:
            print(f"{name} was not saved, so zeros stand in for it")
            flat.as_strided(stored, strides, offset).zero_()
        elif SAVED[name].numel():
            flat.as_strided(stored, strides, offset).copy_(SAVED[name].flatten().view(recorded).view(stored))
        view = flat.as_strided(sizes, strides, offset)
        view = view.conj() if conjugate else view
        return view._neg_view() if negative else view

    return arguments(tensor, dtype)


def describe(result):
    if isinstance(result, (list, tuple)):
        return "; ".join(describe(item) for item in result)
    if not isinstance(result, torch.Tensor) or not result.numel():
        return repr(result)
    values = result.to(torch.complex128 if result.is_complex() else torch.float64)
    largest = values.abs().nan_to_num(nan=0, posinf=0).max()
    counts = f"{int(values.isnan().sum())} NaN, {int(values.isinf().sum())} Inf"
    return f"{result.dtype} {list(result.shape)}: {counts}, largest finite magnitude {largest:g}"


)";

constexpr char kCallOp[] = R"(def call(in_float32):
    given = load(in_float32)
    result = OP(**given)
    written = [given[a.name] for a in OP._schema.arguments if a.alias_info and a.alias_info.is_write]
    return written if result is None else result


OP = $0
if not isinstance(OP, torch._ops.OpOverload):
    raise SystemExit("OP is not an operator")
for label, in_float32 in (("as recorded", False), ("in float32", True)):
    try:
        print(f"{label}: {describe(call(in_float32))}")
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        print(f"{label}: {type(error).__name__}: {error}")
)";

constexpr char kCompileGraph[] = R"(def dtype(recorded):
    return recorded


def graph($0):
$1

OPS = [
$2]
if not all(isinstance(op, torch._ops.OpOverload) for op in OPS):
    raise SystemExit("one of OPS is not an operator")
print("torch", torch.__version__)
for label, function in (("op by op", graph), ("compiled", torch.compile(graph))):
    torch.manual_seed(0)
    print(f"{label}: {describe(function(*load(False)['inputs']))}")
)";

// What a graph does with the results of its ops, and with dynamic sizes.
constexpr absl::string_view kOperators[] = {
    "add", "floordiv", "getitem", "mod", "mul", "neg", "sub", "truediv"};

absl::Status Refused(const pb::Op& op, absl::string_view why) {
  return absl::FailedPreconditionError(
      absl::StrCat("no script can be written for ", op.site().op(), ": ", why,
                   "; --tensors-only exports its tensors"));
}

bool IsIdentifier(absl::string_view text) {
  return !text.empty() && text.size() <= 64 && !absl::ascii_isdigit(text[0]) &&
         std::all_of(text.begin(), text.end(),
                     [](char c) { return absl::ascii_isalnum(c) || c == '_'; });
}

std::string StringLiteral(absl::string_view text) {
  const std::string quoted = absl::StrCat("\"", absl::CEscape(text), "\"");
  const bool ascii = std::all_of(text.begin(), text.end(), absl::ascii_isascii);
  return ascii ? quoted : absl::StrCat("b", quoted, ".decode()");
}

std::string FloatLiteral(double value) {
  if (!std::isfinite(value)) return absl::StrFormat("float(\"%f\")", value);
  const std::string digits = absl::StrFormat("%.17g", value);
  return digits.find_first_of(".e") == std::string::npos ? digits + ".0"
                                                         : digits;
}

std::string DeviceKind(absl::string_view device) {
  return absl::StartsWith(device, "cuda") ? "\"cuda\"" : "\"cpu\"";
}

class ScriptWriter {
 public:
  ScriptWriter(const pb::Slice& slice, const pb::Op& op)
      : slice_(slice), op_(op) {}

  absl::StatusOr<std::string> CallOp() {
    NANHOUND_ASSIGN_OR_RETURN(const std::string callee, Callee(op_));
    NANHOUND_ASSIGN_OR_RETURN(
        const std::string start,
        Start("Calls one op on the inputs that nanhound saved: as recorded, "
              "then in float32.",
              Imports(), op_.arguments_size()));
    return start + absl::Substitute(kCallOp, callee);
  }

  absl::StatusOr<std::string> CompileGraph(const pb::CompiledGraph& graph) {
    is_graph_ = true;
    if (graph.nodes().empty() || op_.arguments().empty())
      return Refused(op_, "its graph was not saved");
    NANHOUND_ASSIGN_OR_RETURN(
        const std::string start,
        Start("Runs a graph on the inputs that nanhound saved: op by op, then "
              "compiled.",
              "import operator\nimport torch._inductor.inductor_prims\n", 1));
    std::vector<std::string> parameters;
    for (; values_ < op_.arguments(0).list().items().size(); ++values_)
      parameters.push_back(absl::StrCat("v", values_));
    std::string body;
    std::set<std::string> ops;
    for (const pb::Op& node : graph.nodes()) {
      NANHOUND_ASSIGN_OR_RETURN(const std::string callee, NodeCallee(node));
      NANHOUND_ASSIGN_OR_RETURN(const std::string arguments,
                                NodeArguments(node.arguments()));
      if (absl::StrContains(callee, "torch.ops."))
        ops.insert(absl::StrCat("    ", callee, ",\n"));
      absl::StrAppend(&body, "    v", values_++, " = ", callee, "(", arguments,
                      ")\n");
    }
    NANHOUND_ASSIGN_OR_RETURN(const std::string results,
                              NodeArguments(graph.results()));
    absl::StrAppend(&body, "    return [", results, "]\n");
    return start + absl::Substitute(kCompileGraph,
                                    absl::StrJoin(parameters, ", "), body,
                                    absl::StrJoin(ops, ""));
  }

 private:
  // It loads the op's first `count` arguments.
  absl::StatusOr<std::string> Start(absl::string_view purpose,
                                    absl::string_view imports, int count) {
    std::string arguments;
    for (int i = 0; i < count; ++i) {
      const pb::Argument& argument = op_.arguments(i);
      if (!IsIdentifier(argument.name())) {
        return Refused(op_, "an argument's name is not an identifier");
      }
      NANHOUND_ASSIGN_OR_RETURN(const std::string value,
                                Expression(argument, argument.name()));
      absl::StrAppend(&arguments, "        ", StringLiteral(argument.name()),
                      ": ", value, ",\n");
    }
    return absl::Substitute(
        kStart, purpose, imports,
        absl::StrJoin(storages_, ", ", absl::PairFormatter(": ")), arguments);
  }

  absl::StatusOr<std::string> NodeCallee(const pb::Op& node) const {
    absl::string_view name = node.site().op();
    if (!absl::ConsumePrefix(&name, "operator::")) return Callee(node);
    if (!absl::c_linear_search(kOperators, name))
      return Refused(node, "it is not the name of an operator");
    return absl::StrCat("operator.", name);
  }

  absl::StatusOr<std::string> NodeArguments(
      const google::protobuf::RepeatedPtrField<pb::Argument>& arguments) {
    std::vector<std::string> words;
    for (const pb::Argument& argument : arguments) {
      const std::string& name = argument.name();
      if (!name.empty() && !IsIdentifier(name))
        return Refused(op_, "an argument's name is not an identifier");
      NANHOUND_ASSIGN_OR_RETURN(const std::string value,
                                Expression(argument, name));
      words.push_back(name.empty() ? value : absl::StrCat(name, "=", value));
    }
    return absl::StrJoin(words, ", ");
  }

  absl::string_view Imports() const {
    if (absl::StartsWith(op_.site().op(), "aten::")) return "";
    if (absl::StartsWith(op_.site().op(), "torchvision::")) {
      return "import torchvision  # noqa: F401\n";
    }
    return "\n# Import the library that defines the op here.\n";
  }

  static absl::StatusOr<std::string> Callee(const pb::Op& op) {
    const std::vector<std::string> parts = absl::StrSplit(op.site().op(), "::");
    const std::string overload =
        op.overload().empty() ? "default" : op.overload();
    // Double underscores would reach Python's own attributes of torch.ops.
    if (parts.size() != 2 || !IsIdentifier(parts[0]) ||
        !IsIdentifier(parts[1]) || !IsIdentifier(overload) ||
        absl::StartsWith(parts[0], "__") || absl::StartsWith(overload, "__")) {
      return Refused(op, "it is not the name of an operator");
    }
    if (const auto refusal = RefusalToRun(op.site().op())) {
      return Refused(op, *refusal);
    }
    const std::string packet =
        absl::StrCat("torch.ops.", parts[0], ".", parts[1]);
    return overload == "from" ? absl::StrCat("getattr(", packet, ", \"from\")")
                              : absl::StrCat(packet, ".", overload);
  }

  absl::StatusOr<std::string> Constant(
      const std::string& name,
      std::initializer_list<absl::string_view> known) const {
    if (std::find(known.begin(), known.end(), name) == known.end()) {
      return Refused(op_, absl::StrCat("the constant ", name, " is unknown"));
    }
    return "torch." + name;
  }

  absl::StatusOr<std::string> TorchDtype(const std::string& name) const {
    if (FindDtype(name) == nullptr) {
      return Refused(op_, absl::StrCat("the dtype ", name, " is unknown"));
    }
    return "torch." + name;
  }

  absl::StatusOr<std::string> Tensor(const pb::Tensor& tensor,
                                     const std::string& name) {
    NANHOUND_ASSIGN_OR_RETURN(const std::string dtype,
                              TorchDtype(tensor.dtype()));
    if (tensor.storage() >= static_cast<uint32_t>(slice_.storages_size())) {
      return Refused(op_, absl::StrCat("the storage of ", name, " is missing"));
    }
    const pb::Storage& storage = slice_.storages(tensor.storage());
    storages_[tensor.storage()] = absl::StrCat(
        "(", storage.bytes(), ", ", DeviceKind(storage.device()), ")");
    return absl::StrCat(
        "tensor(", StringLiteral(name), ", ", dtype, ", ",
        Brackets(tensor.sizes()), ", ", Brackets(tensor.strides()),
        ", offset=", tensor.offset(), ", storage=", tensor.storage(),
        tensor.conjugate() ? ", conjugate=True" : "",
        tensor.negative() ? ", negative=True" : "", ")");
  }

  absl::StatusOr<std::string> List(const pb::Argument::List& list,
                                   const std::string& name) {
    std::vector<std::string> items;
    for (const pb::Argument& item : list.items()) {
      const std::string item_name = absl::StrCat(name, ".", items.size());
      NANHOUND_ASSIGN_OR_RETURN(const std::string value,
                                Expression(item, item_name));
      items.push_back(value);
    }
    return absl::StrCat("[", absl::StrJoin(items, ", "), "]");
  }

  absl::StatusOr<std::string> Expression(const pb::Argument& argument,
                                         const std::string& name) {
    switch (argument.value_case()) {
      case pb::Argument::kTensor:
        return Tensor(argument.tensor(), name);
      case pb::Argument::kBoolean:
        return argument.boolean() ? "True" : "False";
      case pb::Argument::kInteger:
        return absl::StrCat(argument.integer());
      case pb::Argument::kReal:
        return FloatLiteral(argument.real());
      case pb::Argument::kComplex:
        return absl::StrCat("complex(", FloatLiteral(argument.complex().real()),
                            ", ", FloatLiteral(argument.complex().imaginary()),
                            ")");
      case pb::Argument::kText:
        // The compiler pastes an assert's message into the code that it makes.
        if (is_graph_ && !IsIdentifier(argument.text())) return "\"\"";
        return StringLiteral(argument.text());
      case pb::Argument::kList:
        return List(argument.list(), name);
      case pb::Argument::kDevice:
        return absl::StrCat("torch.device(device(",
                            DeviceKind(argument.device()), "))");
      case pb::Argument::kDtype: {
        NANHOUND_ASSIGN_OR_RETURN(const std::string dtype,
                                  TorchDtype(argument.dtype()));
        return absl::StrCat("dtype(", dtype, ")");
      }
      case pb::Argument::kLayout:
        return Constant(argument.layout(), {"strided"});
      case pb::Argument::kMemoryFormat:
        return Constant(argument.memory_format(),
                        {"contiguous_format", "preserve_format",
                         "channels_last", "channels_last_3d"});
      case pb::Argument::kGraphValue:
        if (argument.graph_value() >= static_cast<uint32_t>(values_))
          return Refused(op_, "it uses a value before there is one");
        return absl::StrCat("v", argument.graph_value());
      case pb::Argument::kUnsupported:
        return Refused(op_, absl::StrCat("its argument ", name, " is ",
                                         argument.unsupported()));
      case pb::Argument::kGenerator:
      case pb::Argument::kUndefinedTensor:
      case pb::Argument::VALUE_NOT_SET:
        break;
    }
    return "None";
  }

  const pb::Slice& slice_;
  const pb::Op& op_;
  std::map<uint32_t, std::string> storages_;
  bool is_graph_ = false;
  int values_ = 0;  // Of a graph, so far.
};

}  // namespace

absl::StatusOr<std::string> ReproScript(const pb::Slice& slice,
                                        const pb::Op& op) {
  return ScriptWriter(slice, op).CallOp();
}

absl::StatusOr<std::string> GraphScript(const pb::Slice& slice,
                                        const pb::Op& op,
                                        const pb::CompiledGraph& graph) {
  return ScriptWriter(slice, op).CompileGraph(graph);
}

}  // namespace nanhound
