// An optimizer's step. Reading its groups in Python would be a tenth of what a
// small step costs to watch, so that is done here. See api_support.h.
#include <cmath>
#include <optional>
#include <vector>

#include "tracer/api/api_support.h"
#include "tracer/hook/cpp_steps.h"
#include "tracer/site/thread_state.h"

namespace nanhound {
namespace optimizer_api {

// Null unless `group` is a dict that has the key. It runs no code of the
// program's.
template <const char* const& kKey>
void* ItemOf(void* group) {
  static void* const key = PyUnicode_InternFromString(kKey);
  return PyDict_GetItem(group, key);
}
constexpr const char* kRate = "lr";
constexpr const char* kDecay = "weight_decay";
constexpr const char* kMomentum = "momentum";
constexpr const char* kEps = "eps";
constexpr const char* kParameters = "params";

// A schedule may give one of NumPy's floats, which are Python's too.
std::optional<double> NumberOf(void* object) {
  if (object == nullptr) return std::nullopt;
  void* type = PyObject_Type(object);
  const bool is_number =
      PyType_IsSubtype(type, &PyFloat_Type) != 0 || type == &PyLong_Type;
  Py_DecRef(type);
  return is_number ? std::optional(PyFloat_AsDouble(object)) : std::nullopt;
}

// Of a list of groups. See Update.
struct Settings {
  bool odd = false;
  double rate = NAN;
  at::Tensor rate_tensor;
};

}  // namespace optimizer_api

template <>
struct python::Argument<const optimizer_api::Settings&> {
  explicit Argument(void* groups);
  optimizer_api::Settings value;
};

namespace optimizer_api {

void AddGroup(void* group, bool is_first, Settings& settings) {
  void* given = ItemOf<kRate>(group);
  const std::optional<double> rate = NumberOf(given);
  if (rate && !(*rate <= settings.rate)) settings.rate = *rate;
  if (!rate && is_first && given != nullptr && python::IsTensor(given)) {
    const python::Argument<const at::Tensor&> tensor(given);
    if (IsPlain(tensor.value) && tensor.value.numel() == 1)
      settings.rate_tensor = tensor.value;
  }
  const double decay =
      rate.value_or(0) * NumberOf(ItemOf<kDecay>(group)).value_or(0);
  const double eps = NumberOf(ItemOf<kEps>(group)).value_or(1);
  // Within these, no weight grows faster than its gradients add up.
  const bool is_bounded = std::abs(rate.value_or(0)) <= 1e3 && decay >= 0 &&
                          decay <= 1 &&
                          NumberOf(ItemOf<kMomentum>(group)).value_or(0) <= 1;
  settings.odd |= !(is_bounded && eps >= 1e-30 && std::isfinite(eps));
}

// False if a tensor keeps its elements elsewhere, as a DTensor does.
bool AddWithGradients(void* parameters, void* list) {
  const auto wraps = [](const c10::TensorImpl& tensor) {
    return tensor.key_set().has(c10::DispatchKey::Python);
  };
  const ssize_t count = parameters ? PyList_Size(parameters) : -1;
  for (ssize_t i = 0; i < count; ++i) {
    void* object = PyList_GetItem(parameters, i);
    const c10::TensorImpl* parameter = python::ImplOf(object);
    if (parameter == nullptr || wraps(*parameter)) return false;
    const at::Tensor& gradient = parameter->grad();
    if (!gradient.defined()) continue;
    if (wraps(*gradient.unsafeGetTensorImpl()) ||
        PyList_Append(list, object) != 0) {
      return false;
    }
  }
  return count >= 0;
}

// A list of the groups' parameters that have a gradient; None unless all of
// them and their gradients are ordinary tensors.
PythonObject OrdinaryParameters(PythonObject groups) {
  void* list = PyList_New(0);
  bool are_ordinary = list != nullptr;
  for (ssize_t i = 0; are_ordinary && i < PyList_Size(groups.object); ++i) {
    are_ordinary = AddWithGradients(
        ItemOf<kParameters>(PyList_GetItem(groups.object, i)), list);
  }
  if (are_ordinary) return {list};
  PyErr_Clear();
  Py_DecRef(list);
  return {python::None()};
}

// With no gradients, it takes the parameters' own.
bool Announce(Update update) {
  const std::shared_ptr<Session> session = ActiveSession();
  if (!session) return false;
  std::vector<at::Tensor> own;
  if (update.gradients.empty()) {
    own.reserve(update.parameters.size());
    for (const at::Tensor& parameter : update.parameters)
      own.push_back(parameter.unsafeGetTensorImpl()->grad());
    update.gradients = own;
  }
  update.context = CaptureContext(nullptr);
  session->ExpectUpdate(update);
  return session->BeforeUpdate(update);
}

// See Update. Returns whether it is to be skipped.
bool BeforeUpdate(Tensors parameters, Tensors gradients, Tensors others,
                  Update::Guard guard, bool first, uint64_t optimizer,
                  const Settings& settings, const at::Tensor& gradient_scale,
                  bool uses_gradients) {
  return Announce({parameters, gradients, others, guard, first, settings.odd,
                   optimizer, settings.rate, settings.rate_tensor,
                   gradient_scale, uses_gradients});
}

void NoteNormBeforeClipping(const at::Tensor& norm) {
  WithSession([&](Session& session) { session.NoteNormBeforeClipping(norm); });
}

void NoteSecondMoments(Tensors parameters, Tensors moments, double correction) {
  WithSession([&](Session& session) {
    session.NoteSecondMoments({parameters, moments, correction});
  });
}

void AfterUpdate(Tensors parameters) {
  WithSession([&](Session& session) { session.AfterUpdate(parameters); });
}

void NoteSkippedUpdate() {
  WithTracer([](Tracer& tracer) { tracer.NoteSkippedUpdate(); });
}

constinit PythonMethod methods[] = {
    NeverWaits<OrdinaryParameters>("ordinary_parameters"),
    MayWait<BeforeUpdate>("before_update"),
    MayWait<NoteNormBeforeClipping>("note_norm_before_clipping"),
    MayWait<NoteSecondMoments>("note_second_moments"),
    MayWait<AfterUpdate>("after_update"),
    MayWait<NoteSkippedUpdate>("note_skipped_update"),
};

}  // namespace optimizer_api

python::Argument<const optimizer_api::Settings&>::Argument(void* groups) {
  for (ssize_t i = 0, count = PyList_Size(groups); i < count; ++i)
    optimizer_api::AddGroup(PyList_GetItem(groups, i), i == 0, value);
}

absl::Span<PythonMethod> OptimizerMethods() { return optimizer_api::methods; }

NANHOUND_API int nanhound_before_step(void* const* parameters, int64_t count) {
  const BorrowedTensors weights(parameters, count);
  Update update{weights.all()};
  if (count > 0) update.optimizer = reinterpret_cast<uintptr_t>(parameters[0]);
  const bool skip = optimizer_api::Announce(std::move(update));
  if (skip) optimizer_api::NoteSkippedUpdate();
  return skip ? 1 : 0;
}

NANHOUND_API void nanhound_after_step(void* const* parameters, int64_t count) {
  WithSession([&](Session& session) {
    session.AfterUpdate(BorrowedTensors(parameters, count).all());
    EndNativeStep(session);
  });
}

}  // namespace nanhound
