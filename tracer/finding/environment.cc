#include "tracer/finding/environment.h"

#include <ATen/Context.h>
#include <google/protobuf/util/json_util.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <exception>
#include <string>
#include <type_traits>

#include "absl/functional/function_ref.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "proto/base/text.h"
#include "tracer/base/device.h"
#include "tracer/base/loaded_torch.h"

namespace nanhound {
namespace {

// Any other variable may hold a secret.
constexpr const char* kHarmlessVariables[] = {
    "CUBLAS_WORKSPACE_CONFIG",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_VISIBLE_DEVICES",
    "LOCAL_RANK",
    "NVIDIA_TF32_OVERRIDE",
    "OMP_NUM_THREADS",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"};

ProcessDescriber process_describer = nullptr;

int IntegerVariable(const char* name) {
  const char* text = std::getenv(name);
  int number = 0;
  return text != nullptr && absl::SimpleAtoi(text, &number) ? number : 0;
}

// It is a bool in torch 2.9, and an enum later.
template <typename Option>
bool IsReduced(Option option) {
  if constexpr (std::is_enum_v<Option>) {
    return option == Option::AllowReducedPrecisionWithSplitK;
  } else {
    return option;
  }
}

void AddSettings(pb::Environment* environment) {
  at::Context& context = at::globalContext();
  const auto add = [&](const char* name, absl::FunctionRef<bool()> get) {
    try {
      const bool value = get();
      (*environment->mutable_settings())[name] = value ? "true" : "false";
    } catch (const std::exception&) {
      // The old getters refuse to answer once the new setters have been used.
    }
  };
  add("allow_tf32_cublas", [&] { return context.allowTF32CuBLAS(); });
  add("allow_tf32_cudnn", [&] { return context.allowTF32CuDNN(); });
  add("allow_fp16_reduction",
      [&] { return IsReduced(context.allowFP16ReductionCuBLAS()); });
  add("allow_bf16_reduction",
      [&] { return IsReduced(context.allowBF16ReductionCuBLAS()); });
  add("allow_fp16_accumulation",
      [&] { return context.allowFP16AccumulationCuBLAS(); });
  add("cudnn_benchmark", [&] { return context.benchmarkCuDNN(); });
  add("cudnn_deterministic", [&] { return context.deterministicCuDNN(); });
  add("deterministic", [&] { return context.deterministicAlgorithms(); });
}

}  // namespace

void SetProcessDescriber(ProcessDescriber describer) {
  process_describer = describer;
}

pb::Header DescribeProcess(std::optional<c10::Device> gpu) {
  pb::Header header;
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  header.set_host(ValidUtf8(host.data()));
  header.set_pid(getpid());
  header.set_rank(IntegerVariable("RANK"));
  header.set_world_size(IntegerVariable("WORLD_SIZE"));
  header.set_program(ValidUtf8(program_invocation_name));

  pb::Environment* environment = header.mutable_environment();
  auto& versions = *environment->mutable_versions();
  versions["nanhound"] = NANHOUND_VERSION;
  const std::string torch = ValidUtf8(LoadedTorchVersion().full);
  versions["torch"] = torch.empty() ? NANHOUND_TORCH_BUILD : torch;
  if (gpu) {
    DescribeDevice(*gpu, environment);
    try {
      versions["cuDNN"] = absl::StrCat(at::Context::versionCuDNN());
    } catch (const std::exception&) {
      versions["cuDNN"] = "none";
    }
  }
  AddSettings(environment);
  for (const char* name : kHarmlessVariables) {
    if (const char* value = std::getenv(name)) {
      (*environment->mutable_variables())[name] = ValidUtf8(value);
    }
  }
  const char* json = process_describer ? process_describer() : nullptr;
  if (pb::Header more;
      json && google::protobuf::util::JsonStringToMessage(json, &more).ok()) {
    header.MergeFrom(more);
  }
  return header;
}

}  // namespace nanhound
