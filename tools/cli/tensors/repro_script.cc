#include "tools/cli/tensors/repro_script.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/substitute.h"
#include "proto/base/status_macros.h"
#include "proto/dtype.h"
#include "proto/op_safety.h"
#include "proto/print/phrases.h"

namespace nanhound {
namespace {

constexpr char kScript[] =
    R"("""Calls one op on the inputs that nanhound saved: as recorded, then in float32."""

from pathlib import Path

import torch
$0from safetensors.torch import load_file

OP = $1
STORAGES = {$2}  # Their bytes and devices.
SAVED = load_file(Path(__file__).with_name("inputs.safetensors"))


def arguments(tensor, dtype):
    return {
$3    }


def device(kind):
    return "cuda" if kind == "cuda" and torch.cuda.is_available() else "cpu"


def call(in_float32):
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

    given = arguments(tensor, dtype)
    result = OP(**given)
    written = [given[a.name] for a in OP._schema.arguments if a.alias_info and a.alias_info.is_write]
    return written if result is None else result


def describe(result):
    if isinstance(result, (list, tuple)):
        return "; ".join(describe(item) for item in result)
    if not isinstance(result, torch.Tensor) or not result.numel():
        return repr(result)
    values = result.to(torch.complex128 if result.is_complex() else torch.float64)
    largest = values.abs().nan_to_num(nan=0, posinf=0).max()
    counts = f"{int(values.isnan().sum())} NaN, {int(values.isinf().sum())} Inf"
    return f"{result.dtype} {list(result.shape)}: {counts}, largest finite magnitude {largest:g}"


if not isinstance(OP, torch._ops.OpOverload):
    raise SystemExit("OP is not an operator")
for label, in_float32 in (("as recorded", False), ("in float32", True)):
    try:
        print(f"{label}: {describe(call(in_float32))}")
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        print(f"{label}: {type(error).__name__}: {error}")
)";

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

  absl::StatusOr<std::string> Write() {
    NANHOUND_ASSIGN_OR_RETURN(const std::string callee, Callee());
    std::string arguments;
    for (const pb::Argument& argument : op_.arguments()) {
      if (!IsIdentifier(argument.name())) {
        return Refused(op_, "an argument's name is not an identifier");
      }
      NANHOUND_ASSIGN_OR_RETURN(const std::string value,
                                Expression(argument, argument.name()));
      absl::StrAppend(&arguments, "        ", StringLiteral(argument.name()),
                      ": ", value, ",\n");
    }
    return absl::Substitute(
        kScript, Imports(), callee,
        absl::StrJoin(storages_, ", ", absl::PairFormatter(": ")), arguments);
  }

 private:
  absl::string_view Imports() const {
    if (absl::StartsWith(op_.site().op(), "aten::")) return "";
    if (absl::StartsWith(op_.site().op(), "torchvision::")) {
      return "import torchvision  # noqa: F401\n";
    }
    return "\n# Import the library that defines the op here.\n";
  }

  absl::StatusOr<std::string> Callee() const {
    const std::vector<std::string> parts =
        absl::StrSplit(op_.site().op(), "::");
    const std::string overload =
        op_.overload().empty() ? "default" : op_.overload();
    // Double underscores would reach Python's own attributes of torch.ops.
    if (parts.size() != 2 || !IsIdentifier(parts[0]) ||
        !IsIdentifier(parts[1]) || !IsIdentifier(overload) ||
        absl::StartsWith(parts[0], "__") || absl::StartsWith(overload, "__")) {
      return Refused(op_, "it is not the name of an operator");
    }
    if (const auto refusal = RefusalToRun(op_.site().op())) {
      return Refused(op_, *refusal);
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
};

}  // namespace

absl::StatusOr<std::string> ReproScript(const pb::Slice& slice,
                                        const pb::Op& op) {
  return ScriptWriter(slice, op).Write();
}

}  // namespace nanhound
