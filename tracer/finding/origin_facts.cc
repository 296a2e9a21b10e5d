#include "tracer/finding/origin_facts.h"

#include <algorithm>
#include <string>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "proto/names.h"
#include "tracer/ops/argument_codec.h"
#include "tracer/site/site_table.h"
#include "tracer/tape/scan_item.h"

namespace nanhound {
namespace {

void AddPath(const Chain& end, pb::Finding* finding) {
  auto& path = *finding->mutable_path();
  for (const Link* link = end.get(); link; link = link->parent.get()) {
    const OpContext& context = link->hop.context;
    // The link from a compiled graph's ops to its results is no op of the
    // program.
    if (link->parent && link->left_out == 0 && context.compiled_op != 0 &&
        context.own.op->info.stem() == "copy")
      continue;
    pb::Hop* hop = path.Add();
    *hop->mutable_site() = FullSite(link->hop.context);
    *hop->mutable_census() = ToProto(link->hop.census);
    hop->set_step(link->hop.context.step);
    hop->set_integer(link->hop.integer);
    hop->set_hops_left_out_before(link->left_out);
  }
  std::reverse(path.pointer_begin(), path.pointer_end());
}

const char* NoteOn(const Birth& birth, const BirthKind& diagnosis) {
  if (birth.by_triton()) {
    return "This Triton kernel wrote the value, and none of its inputs "
           "accounts for it.";
  }
  if (diagnosis.outside_dispatcher && birth.context.compiled_op != 0) {
    return "The kernels that torch.compile made gave this value, but the same "
           "graph is finite when it runs op by op on the same inputs. That is "
           "a fault of the compiler, or a difference in rounding.";
  }
  if (diagnosis.launch) {
    return "This kernel, launched outside any op, was the last to be given the "
           "tensor.";
  }
  if (diagnosis.outside_dispatcher) {
    return "No op made the value: NumPy, compiled code or an extension wrote "
           "into the tensor next to this line.";
  }
  switch (birth.entry) {
    case ValueSource::kUninitialised:
      return "The memory was allocated here, and no op wrote to it before it "
             "was read. It is uninitialised, or an extension wrote it.";
    case ValueSource::kUnseen:
      return "The value was already there when this op read it. It came from "
             "data, a checkpoint, shared memory or code outside the "
             "dispatcher.";
    case ValueSource::kHandedIn:
      return "The value came in here from NumPy or Python numbers.";
    case ValueSource::kReceived:
      return "The value came from another process.";
    case ValueSource::kNotRerun:
      return "This op made the value, or was given it. A rerun leaves out ops "
             "on sparse, nested or quantized tensors, and on objects. "
             "`nanhound run` traces them.";
    case ValueSource::kComputed:
      break;
  }
  if (birth.strength != Strength::kConstant) return nullptr;
  return birth.infinite()
             ? "The value is a constant that this op wrote on purpose."
             : "The op was given NaN as a plain number. Look at where the "
               "program computes that, such as a learning rate's schedule.";
}

std::string ParameterOf(const Op& op, int position) {
  for (const Operand& input : op.inputs) {
    if (input.role.type != pb::Damage::NONE && op.Joins(input, position)) {
      return SiteTable::Get().Name(input.role.name);
    }
  }
  return "";
}

}  // namespace

const Operand& OperandOfBirth(const Birth& birth, const Op& op) {
  return birth.entry == ValueSource::kComputed ? op.outputs[birth.operand]
                                               : op.inputs[birth.operand];
}

void DescribeOrigin(const OpContext& context, c10::ScalarType dtype,
                    pb::Finding* finding) {
  *finding->mutable_site() = FullSite(context);
  finding->set_step(context.step);
  finding->set_dtype(DtypeName(dtype));
  finding->set_autocast(context.autocast);
  finding->set_call(context.call);
  AddStack(context.own.stack, finding->mutable_stack());
  AddStack(context.forward.stack, finding->mutable_forward_stack());
}

void DescribeBirth(FindingRequest& found, Batches& batches,
                   pb::Finding* finding) {
  const Birth& birth = *found.chain->birth;
  if (!found.diagnosis) found.diagnosis = KindOf(birth);
  const BirthKind& diagnosis = *found.diagnosis;
  OpContext context = birth.context;
  if (diagnosis.launch) {
    context = diagnosis.launch->context;
    context.step = birth.context.step;
  }
  DescribeOrigin(context, static_cast<c10::ScalarType>(birth.dtype), finding);
  finding->set_kind(diagnosis.kind);
  finding->set_received(birth.entry == ValueSource::kReceived);
  if (diagnosis.element) *finding->mutable_element() = *diagnosis.element;
  AddPath(found.chain, finding);
  if (const char* note = NoteOn(birth, diagnosis)) finding->add_notes(note);
  if (birth.constant) {
    const pb::Site site = SiteTable::Get().SiteOf(*birth.constant);
    const bool is_literal = absl::StartsWith(site.op(), "aten::lift_fresh");
    const std::string source =
        absl::StrCat(", from ", is_literal ? "Python or NumPy" : site.op(),
                     " at ", Place(site.frame()), ".");
    finding->add_notes(
        birth.from_missing_value
            ? absl::StrCat("Its input held a NaN that the loss leaves out",
                           source,
                           " But a gradient of 0 times NaN is NaN. Mask the "
                           "NaN before this line, not after it.")
            : absl::StrCat("Its input held a deliberate infinity", source));
  }
  const Shared<Op> op = birth.op.lock();
  if (diagnosis.outside_dispatcher) {
    finding->set_outside_dispatcher(true);
    std::string kernel = diagnosis.launch ? *diagnosis.launch->kernel : "";
    if (op && op->compiled_graph) {
      *finding->mutable_compiled_graph() = *op->compiled_graph;
      kernel = op->compiled_graph->kernel();
    } else if (birth.by_triton()) {
      kernel =
          std::string{absl::StripPrefix(finding->site().op(), kTritonOpPrefix)};
    }
    if (op && (op->compiled_graph || birth.by_triton())) {
      found.end.origin = op;
      found.end.birth = &birth;
    }
    finding->mutable_site()->set_op(kernel);
    *finding->mutable_path(0)->mutable_site() = finding->site();
    return;
  }

  if (!op) {
    finding->add_notes(
        "The op's tensors were no longer held, so none are saved.");
    return;
  }
  const Operand& faulty = OperandOfBirth(birth, *op);
  // A slice would begin after the fault, and its replay would blame this op.
  if (!HasOrigin(diagnosis.kind))
    return finding->set_device(faulty.device.str());
  found.end.origin = op;
  found.end.birth = &birth;
  found.end.position = op->PositionOf(faulty);
  if (const std::optional<pb::Element>& element = diagnosis.element) {
    found.end.faulty = &faulty;
    found.end.faulty_index = {element->index().begin(), element->index().end()};
  }
  if (context.phase != pb::OPTIMIZER)
    batches.Locate(op, faulty, diagnosis.bad_boxes, finding);
  if (birth.entry != ValueSource::kComputed &&
      faulty.role.type == pb::Damage::PARAMETER) {
    finding->set_parameter(SiteTable::Get().Name(faulty.role.name));
  } else if (context.phase == pb::OPTIMIZER) {
    const std::string name =
        op->kind() ? ParameterOf(*op, found.end.position) : "";
    // The name of an optimizer's state is "KEY of PARAMETER".
    const std::string& full = name.empty() ? found.damage.name() : name;
    const size_t of = full.find(" of ");
    finding->set_parameter(of == std::string::npos ? full
                                                   : full.substr(of + 4));
  }
  if (birth.entry != ValueSource::kComputed || op->inputs.empty()) return;
  if (absl::c_linear_search(op->inputs.front().sizes(), 0))
    finding->add_notes("Its input has no elements.");
  if (absl::c_any_of(op->inputs, [](const Operand& in) { return in.opaque; })) {
    finding->add_notes(
        "An input is a nested, quantized or compressed sparse tensor, which is "
        "not checked. The value may have come in with it.");
  }
}

}  // namespace nanhound
