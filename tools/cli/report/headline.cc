#include "tools/cli/report/headline.h"

#include "absl/strings/str_cat.h"
#include "proto/names.h"
#include "proto/print/phrases.h"
#include "tools/cli/report/instability_sections.h"

namespace nanhound {
namespace {

std::string Named(absl::string_view noun, const std::string& name,
                  absl::string_view unnamed) {
  return name.empty() ? absl::StrCat(unnamed) : absl::StrCat(noun, " ", name);
}

std::string OrElse(const std::string& text, absl::string_view fallback) {
  return text.empty() ? absl::StrCat(fallback) : text;
}

std::string FailedOp(const pb::Finding& finding) {
  return OrElse(finding.failure().site().op(),
                OrElse(finding.damage().site().op(), "an op"));
}

absl::string_view During(pb::Phase phase) {
  if (phase == pb::BACKWARD) return "in the backward pass";
  return phase == pb::OPTIMIZER ? "in the optimizer step"
                                : "in the forward pass";
}

std::string Pole(const std::string& op) {
  const std::string name = StemOf(op);
  if (name == "div" || name == "addcdiv" || name == "reciprocal" ||
      name == "rsqrt") {
    return "a division by zero";
  }
  if (name == "log" || name == "log2" || name == "log10" || name == "log1p") {
    return "the logarithm of zero";
  }
  return absl::StrCat("a pole of ", OrElse(ShortOp(op), "an op"));
}

std::string Fault(const pb::Finding& finding) {
  if (finding.received()) return "a non-finite value from another process";
  if (finding.outside_dispatcher()) {
    return "a non-finite value written by a kernel outside the dispatcher";
  }
  const std::string dtype = ShortDtype(finding.dtype());
  switch (finding.kind()) {
    case pb::KIND_OVERFLOW:
      return absl::StrCat(OrElse(dtype, "an"), " overflow");
    case pb::KIND_INF:
      return Pole(finding.site().op());
    case pb::KIND_NAN:
      return absl::StrCat("an invalid ",
                          OrElse(ShortOp(finding.site().op()), "operation"));
    case pb::KIND_BAD_INPUT:
      return "an input that was already non-finite";
    case pb::KIND_OP_ERROR:
      if (finding.failure().has_bad_index()) return "an index out of range";
      if (finding.failure().dtypes_size() > 0) return "mixed dtypes";
      return "arguments that the op rejected";
    case pb::KIND_TRANSIENT:
      return "a transient fault, which a rerun of the step did not give again";
    case pb::KIND_UNLOCATED:
      return "unknown, as the step could not be rerun";
    case pb::KIND_FP16_RANGE:
      return absl::StrCat("a large ", OrElse(dtype, "finite"), " result");
    default:
      return "a fault of a kind that this version does not know";
  }
}

std::string SurvivedEvent(const pb::Damage& damage) {
  const std::string value = OrElse(WorstValue(damage.census()),
                                   "an integer cast from a non-finite value");
  const bool escaped = damage.type() == pb::Damage::ESCAPE;
  if (damage.skipped_steps() > 0) {
    return absl::StrCat("the program had dropped ", damage.skipped_steps(),
                        escaped ? " non-finite losses in a row"
                                : " steps in a row over non-finite gradients");
  }
  if (damage.loss_scale() > 0) {
    return absl::StrCat("skipped steps had brought GradScaler's scale down to ",
                        Number(damage.loss_scale()));
  }
  return absl::StrCat(escaped ? "the program read "
                              : "the program went on after a gradient became ",
                      value);
}

std::string Event(const pb::Finding& finding) {
  const pb::Damage& damage = finding.damage();
  if (damage.type() == pb::Damage::EXCEPTION ||
      finding.kind() == pb::KIND_PROGRAM_ERROR) {
    return absl::StrCat(
        "the program raised ",
        OrElse(finding.failure().exception_type(), "an exception"));
  }
  if (finding.kind() == pb::KIND_FP16_RANGE) {
    return "a value would not fit in fp16";
  }
  switch (damage.type()) {
    case pb::Damage::LOSS:
    case pb::Damage::PARAMETER:
    case pb::Damage::OPTIMIZER_STATE:
    case pb::Damage::BUFFER:
    case pb::Damage::MODULE_OUTPUT:
      return absl::StrCat(DamagedThing(damage), " became ",
                          OrElse(WorstValue(damage.census()), "non-finite"));
    case pb::Damage::SKIPPED_STEPS:
      return absl::StrCat("GradScaler had skipped ", damage.skipped_steps(),
                          " steps in a row");
    case pb::Damage::GRADIENTS:
    case pb::Damage::ESCAPE:
      return SurvivedEvent(damage);
    case pb::Damage::OP_ERROR:
      return absl::StrCat(FailedOp(finding), " raised an error");
    case pb::Damage::DEVICE_ASSERT:
      return absl::StrCat(FailedOp(finding), " hit a device-side assert");
    case pb::Damage::VANISHED:
      return "an overflow may have changed results silently";
    case pb::Damage::LEFT_PROCESS:
      return "a non-finite value went to other processes";
    default:
      return "a non-finite value appeared";
  }
}

int64_t DamageStep(const pb::Finding& finding) {
  return finding.damage().type() == pb::Damage::NONE ? finding.step()
                                                     : finding.damage().step();
}

}  // namespace

std::string DamagedThing(const pb::Damage& damage) {
  switch (damage.type()) {
    case pb::Damage::LOSS:
      return "the loss";
    case pb::Damage::PARAMETER:
      return damage.gradient()
                 ? Named("the gradient of", damage.name(), "a gradient")
                 : Named("parameter", damage.name(), "a parameter");
    case pb::Damage::OPTIMIZER_STATE:
      return Named("optimizer state", damage.name(), "the optimizer's state");
    case pb::Damage::BUFFER:
      return Named("buffer", damage.name(), "a module's buffer");
    case pb::Damage::MODULE_OUTPUT:
      return Named("the output of", damage.name(), "the model's output");
    case pb::Damage::SKIPPED_STEPS:
    case pb::Damage::GRADIENTS:
      return "the gradients";
    case pb::Damage::ESCAPE:
      return damage.site().source().file().empty()
                 ? "read by the program"
                 : "read at " + SitePlace(damage.site());
    default:
      return "";
  }
}

std::string DamagePhrase(const pb::Finding& finding) {
  if (finding.has_instability()) return DeparturePhrase(finding);
  return absl::StrCat(Event(finding), " at step ", DamageStep(finding));
}

std::string CausePhrase(const pb::Finding& finding) {
  if (finding.kind() == pb::KIND_PROGRAM_ERROR) {
    return "an error outside any traced op";
  }
  if (!HasOrigin(finding.kind())) return Fault(finding);
  std::string cause =
      absl::StrCat(Fault(finding), " ", During(finding.site().phase()));
  if (finding.step() != DamageStep(finding)) {
    absl::StrAppend(&cause, " of step ", finding.step());
  }
  return cause;
}

std::string Headline(const pb::Finding& finding) {
  if (finding.kind() == pb::KIND_SAVED_STEP) {
    return absl::StrCat("step ", finding.step(),
                        finding.slice().ops().empty() ? " was not" : " was",
                        " saved for `nanhound compare`.");
  }
  if (finding.has_instability()) {
    return absl::StrCat("warning: ", DeparturePhrase(finding),
                        ". No value was non-finite.");
  }
  return absl::StrCat(finding.severity() == pb::WARNING ? "warning: " : "",
                      DamagePhrase(finding), ". Cause: ", CausePhrase(finding),
                      ".");
}

}  // namespace nanhound
