#include "proto/print/fix_script.h"

#include <filesystem>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "proto/base/file.h"
#include "proto/base/status_macros.h"
#include "proto/base/text.h"
#include "proto/print/fix_advice.h"
#include "proto/print/phrases.h"

namespace nanhound {
namespace {

// A longer series of layers is written as one line.
constexpr size_t kMaxListed = 3;

constexpr absl::string_view kSignature = "# Written by `nanhound bisect`.";

constexpr absl::string_view kUsage = R"(
"""Call apply(model) once the model has its dtype, and before it is wrapped, compiled or given to an optimizer."""

)";

constexpr absl::string_view kMasterWeights = R"(    model.float()
    _run_under_autocast(model, dtype=torch.$dtype)
)";

constexpr absl::string_view kKeepModules = R"(    for name in FP32_MODULES:
        module = model.get_submodule(name).float()
        module.register_forward_pre_hook(partial(_cast_inputs, torch.float32), with_kwargs=True)
)";

constexpr absl::string_view kAutocastOff =
    "        _run_under_autocast(module, enabled=False)\n";

// A norm layer written in Python takes any dtype, and may need the range.
constexpr absl::string_view kCastBack =
    R"(    # Their results stay float32 until they reach a layer that takes only its weights' dtype.
    for layer in model.modules():
        weight = next(layer.parameters(recurse=False), None)
        if weight is not None and weight.dtype in (torch.float16, torch.bfloat16):
            if type(layer).__module__.startswith("torch.") or (weight.dim() > 1 and not list(layer.children())):
                layer.register_forward_pre_hook(partial(_cast_inputs, weight.dtype), with_kwargs=True)
)";

constexpr absl::string_view kCastInputs = R"(

def _cast_inputs(dtype, module, args, kwargs):
    def cast(x):
        if type(x) in (tuple, list):
            return type(x)(map(cast, x))
        return x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x

    return cast(args), {key: cast(value) for key, value in kwargs.items()}
)";

// With partial, unlike a closure, a deep copy of the model calls its own
// layers.
constexpr absl::string_view kRunUnderAutocast = R"(

def _run_under_autocast(module, **options):
    def call(forward, /, *args, **kwargs):
        gpu = "cuda" if torch.cuda.is_available() else "cpu"
        with torch.autocast("cpu", **options), torch.autocast(gpu, **options):
            return forward(*args, **kwargs)

    module.forward = update_wrapper(partial(call, module.forward), module.forward)
)";

std::string PythonString(absl::string_view text) {
  return absl::StrCat("\"", absl::Utf8SafeCEscape(ValidUtf8(text)), "\"");
}

std::string ModuleList(const pb::PlainFix& plain) {
  std::string list = "\nFP32_MODULES = [\n";
  for (const ModuleSeries& series :
       InSeries({plain.fp32_modules().begin(), plain.fp32_modules().end()})) {
    if (series.numbers.empty()) {
      absl::StrAppend(&list, "    ", PythonString(series.before), ",\n");
    } else if (series.numbers.size() <= kMaxListed) {
      for (const int number : series.numbers) {
        absl::StrAppend(
            &list, "    ",
            PythonString(absl::StrCat(series.before, number, series.after)),
            ",\n");
      }
    } else {
      const auto literal = [](absl::string_view text) {
        return absl::StrReplaceAll(text, {{"{", "{{"}, {"}", "}}"}});
      };
      absl::StrAppend(
          &list, "    *(f",
          PythonString(literal(series.before) + "{i}" + literal(series.after)),
          " for i in (", absl::StrJoin(series.numbers, ", "), ")),\n");
    }
  }
  return list + "]\n";
}

std::string EditComments(const pb::PlainFix& plain) {
  std::string comments;
  for (const std::string& line :
       WrapSentences(EditSentences(plain, /*only_needed=*/true))) {
    absl::StrAppend(&comments, "#   ", Printable(line), "\n");
  }
  return comments.empty()
             ? ""
             : "\n# apply() cannot reach code outside the model's modules, so "
               "edit these lines:\n" +
                   comments;
}

bool MayReplace(const std::filesystem::path& path) {
  std::error_code error;
  if (!std::filesystem::exists(path, error)) return true;
  const absl::StatusOr<std::string> text = ReadFile(path);
  return text.ok() && absl::StartsWith(*text, kSignature);
}

}  // namespace

bool ChangesModel(const pb::PlainFix& plain) {
  return !plain.fp32_modules().empty() || !plain.forward_dtype().empty();
}

std::string FixScript(const pb::PlainFix& plain) {
  if (!ChangesModel(plain)) {
    return absl::StrCat(
        kSignature, "\nimport warnings\n", EditComments(plain),
        "\n\ndef apply(model):\n    warnings.warn(f\"this fix changes no "
        "module: make the edits listed in {__file__}\", stacklevel=2)\n"
        "    return model\n");
  }
  const bool modules = !plain.fp32_modules().empty();
  const bool master = !plain.forward_dtype().empty();
  const bool autocast = master || plain.autocast();
  std::string script =
      absl::StrCat(kSignature, kUsage, "from functools import partial",
                   autocast ? ", update_wrapper" : "", "\n\nimport torch\n",
                   modules ? ModuleList(plain) : "", EditComments(plain),
                   "\n\ndef apply(model):\n");
  if (master) {
    script += absl::StrReplaceAll(
        kMasterWeights,
        {{"$dtype",
          plain.forward_dtype() == "bfloat16" ? "bfloat16" : "float16"}});
  }
  if (modules) {
    absl::StrAppend(&script, kKeepModules, autocast ? kAutocastOff : "",
                    master ? "" : kCastBack);
  }
  absl::StrAppend(&script, "    return model\n", modules ? kCastInputs : "",
                  autocast ? kRunUnderAutocast : "");
  return script;
}

absl::StatusOr<std::string> WriteFixScript(const pb::PlainFix& plain,
                                           const std::string& fix_path) {
  std::filesystem::path path = fix_path;
  std::string stem = absl::StrReplaceAll(path.stem().string(),
                                         {{"-", "_"}, {".", "_"}, {" ", "_"}});
  while (!MayReplace(path.replace_filename(stem + ".py"))) stem += "_fix";
  NANHOUND_RETURN_IF_ERROR(ReplaceFile(path, FixScript(plain)));
  return path.string();
}

}  // namespace nanhound
