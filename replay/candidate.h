// A candidate is a change to the user's program that might cure a fault, in two
// forms that must agree: a sentence for the user, and an edit of the slice by
// which remedy_search.h tests it.
//
// A user edits a line, not one execution of it. So a candidate changes every op
// of the slice that the line runs, in each layer and in the backward pass.
//
// A slice that ends at the loss holds no backward pass. So a candidate must
// keep gradients finite by its design: it clamps to 1e-8, for instance, never
// to 0.
#ifndef NANHOUND_REPLAY_CANDIDATE_H_
#define NANHOUND_REPLAY_CANDIDATE_H_

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <functional>
#include <string>
#include <vector>

#include "proto/trace.pb.h"
#include "replay/evidence.h"

namespace nanhound::replay {

// An argument of an op of the slice, as an index into pb::Op::arguments.
struct Use {
  int op = 0;
  int argument = 0;
};

struct Candidate {
  std::string kind;  // As in pb::Remedy.
  pb::Site site;
  std::string text;  // Whole sentences.
  std::vector<Use> uses;
  // If set, gives what each of `uses` gets in place of its value. May throw.
  std::function<c10::IValue(const c10::IValue&)> change;
  // If set, it then edits the first output of that op in place.
  std::function<void(const at::Tensor&)> change_result;
  // It corrects a value that others depend on, so they are meant to change.
  bool corrects_data = false;
  // It puts huge negative values where a mask had -inf, which is no growth.
  bool changes_mask = false;
};

// Variants of one candidate, the mildest first. Only one of them is advised.
using Variants = std::vector<Candidate>;

// Changes that keep an op's argument where the op is finite: see Domain. Like
// the next, it may throw.
std::vector<Variants> DomainCandidates(const Evidence& evidence);

// Changes to constants, scales and data that feed the origin.
std::vector<Variants> ValueCandidates(const Evidence& evidence);

// ------------------------------------------------------ Shared by those two

// "At train.py:21". It never names a file of torch.
std::string AtLine(const pb::Site& site);

// Whether both are the same forward op on the same line, in whatever module.
bool SameLine(const pb::Site& a, const pb::Site& b);

// Whether the user's code holds this tensor before the op gets it. It does not
// if one call of torch both makes and reads it.
bool UserCanReach(const Evidence& evidence, Use use);

// `use`, and the same argument of each other forward op on its line.
std::vector<Use> UsesOnLine(const Evidence& evidence, Use use);

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_CANDIDATE_H_
