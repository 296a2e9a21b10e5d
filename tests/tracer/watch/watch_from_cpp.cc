// Trains through one bad batch under nanhound::Watch, for test_on_incident.py.
//
// usage: watch_from_cpp FOLDER continue|stop|skip
#include <ATen/core/Tensor.h>
#include <ATen/ops/ones.h>
#include <c10/core/GradMode.h>
#include <nanhound/nanhound.h>

#include <exception>
#include <iostream>
#include <string>
#include <vector>

namespace {

// All that Watch::Step() uses of a torch::optim::Optimizer, whose headers are
// slow to compile.
struct Descent {
  std::vector<Descent> param_groups() const { return {*this}; }
  std::vector<at::Tensor>& params() { return weights; }
  void zero_grad(bool /*set_to_none*/) { weights[0].mutable_grad().reset(); }
  void step() {
    const c10::NoGradGuard no_grad;
    if (weights[0].grad().defined()) weights[0].sub_(weights[0].grad(), 0.01);
  }

  std::vector<at::Tensor> weights;
};

}  // namespace

int main(int /*argc*/, char** argv) {
  const std::string action = argv[2];
  const at::Tensor weight = at::ones({4}).set_requires_grad(true);
  int step = 0;
  try {
    nanhound::Watch watch(argv[1],
                          action == "stop"   ? nanhound::OnIncident::kStop
                          : action == "skip" ? nanhound::OnIncident::kSkip
                                             : nanhound::OnIncident::kContinue);
    Descent optimizer{{weight}};
    for (; step < 6; ++step) {
      optimizer.zero_grad(true);
      weight.mul(step == 3 ? 0 : 1).square().sum().sqrt().backward();
      watch.Step(optimizer);
    }
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
  }
  std::cout << step
            << (weight.isfinite().all().item<bool>() ? " finite" : " spoilt");
  return 0;
}
