#include "tools/cli/tensors/saved_tensors.h"

#include <cstdint>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "proto/print/phrases.h"
#include "proto/run/run.h"

namespace nanhound {
namespace {

void Collect(const pb::Op& op, const pb::Argument& argument,
             const std::string& name, std::vector<SavedTensor>& tensors) {
  if (argument.has_tensor()) tensors.push_back({name, argument.tensor(), &op});
  for (int i = 0; i < argument.list().items_size(); ++i) {
    Collect(op, argument.list().items(i), absl::StrCat(name, ".", i), tensors);
  }
}

std::string ViewKey(const pb::Tensor& tensor) {
  return absl::StrCat(tensor.storage(), " ", tensor.offset(),
                      Brackets(tensor.sizes()), Brackets(tensor.strides()),
                      tensor.dtype());
}

std::vector<SavedTensor> Loads(const pb::Op& op) {
  std::vector<SavedTensor> tensors;
  for (const pb::Tensor& load : op.loads()) {
    tensors.push_back({absl::StrCat(tensors.size()), load, &op});
  }
  return tensors;
}

}  // namespace

std::vector<SavedTensor> InputTensors(const pb::Op& op) {
  // A name is repeated for every item of a list, so its length is bounded.
  constexpr size_t kLongestName = 64;
  std::vector<SavedTensor> tensors;
  for (const pb::Argument& argument : op.arguments()) {
    Collect(op, argument, argument.name().substr(0, kLongestName), tensors);
  }
  // A load of the same view holds an argument's values just as well.
  absl::flat_hash_map<std::string, uint64_t> loaded;
  for (const pb::Tensor& load : op.loads()) loaded[ViewKey(load)] = load.blob();
  for (SavedTensor& input : tensors) {
    if (input.tensor.blob() == 0) {
      input.tensor.set_blob(loaded[ViewKey(input.tensor)]);
    }
  }
  return tensors;
}

std::vector<SavedTensor> OutputTensors(const pb::Op& op) {
  std::vector<SavedTensor> tensors;
  for (const pb::Output& output : op.outputs()) {
    tensors.push_back({absl::StrCat(tensors.size()), output.tensor(), &op});
  }
  return tensors;
}

std::vector<SavedTensor> SavedTensors(const pb::Finding& finding) {
  const pb::Op* origin = OriginOp(finding);
  std::vector<SavedTensor> all;
  const auto add = [&](const std::string& prefix,
                       std::vector<SavedTensor> tensors) {
    for (SavedTensor& saved : tensors) {
      if (saved.op != origin && saved.tensor.blob() == 0) continue;
      saved.name.insert(0, prefix);
      all.push_back(std::move(saved));
    }
  };
  if (origin != nullptr) {
    add("in.", InputTensors(*origin));
    add("out.", OutputTensors(*origin));
  }
  for (int i = 0; i < finding.slice().ops_size(); ++i) {
    const pb::Op& op = finding.slice().ops(i);
    if (&op == origin) continue;
    const std::vector<SavedTensor> inputs = InputTensors(op);
    absl::flat_hash_set<uint64_t> input_blobs;
    for (const SavedTensor& input : inputs) {
      input_blobs.insert(input.tensor.blob());
    }
    std::vector<SavedTensor> loads = Loads(op);
    std::erase_if(loads, [&](const SavedTensor& load) {
      return input_blobs.contains(load.tensor.blob());
    });
    add(absl::StrCat("op", i, ".in."), inputs);
    add(absl::StrCat("op", i, ".load."), loads);
    add(absl::StrCat("op", i, ".out."), OutputTensors(op));
  }
  return all;
}

absl::StatusOr<SavedTensor> FindSavedTensor(const pb::Finding& finding,
                                            const std::string& name) {
  for (SavedTensor& saved : SavedTensors(finding)) {
    if (saved.name == name || saved.name == "in." + name) {
      return std::move(saved);
    }
  }
  return absl::NotFoundError(absl::StrCat("there is no tensor named ", name,
                                          "; show --tensors lists them"));
}

}  // namespace nanhound
