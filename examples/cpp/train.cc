// Fits a positive quantity by its logarithm. At step 3, one target is zero.
//
// `nanhound run -- ./train` traces this as it is. Built with NANHOUND_LINKED,
// it traces itself.
#include <ATen/core/Tensor.h>
#include <ATen/ops/rand.h>
#include <c10/core/GradMode.h>

#include <exception>
#include <iostream>

#ifdef NANHOUND_LINKED
#include <nanhound/nanhound.h>
#endif

namespace {

void Train() {
#ifdef NANHOUND_LINKED
  const nanhound::Scope traced("nanhound-out");
#endif
  const at::Tensor weight = at::rand({8, 1}).set_requires_grad(true);
  for (int step = 0; step < 6; ++step) {
    const at::Tensor x = at::rand({16, 8});
    const at::Tensor y = x.sum(1, /*keepdim=*/true);
    if (step == 3) y[5].zero_();
    const at::Tensor target = y.log();  // origin
    const at::Tensor loss = x.mm(weight).sub(target).square().mean();
    loss.backward();
    const c10::NoGradGuard no_grad;
    weight.sub_(weight.grad(), 0.05);
    weight.mutable_grad().zero_();
    std::cout << "step " << step << " loss " << loss.item<float>() << "\n";
  }
}

}  // namespace

int main() {
  try {
    Train();
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
  return 0;
}
