#ifndef NANHOUND_TRACER_HOOK_VIEW_KERNELS_H_
#define NANHOUND_TRACER_HOOK_VIEW_KERNELS_H_

namespace nanhound {

// Gives the commonest views kernels of their own on the hook's key, for good.
// They do what the fallback would, but box their arguments only if they raise:
// half of a model's ops are views, and boxing one costs more than running it.
void RegisterViewKernels();

}  // namespace nanhound

#endif  // NANHOUND_TRACER_HOOK_VIEW_KERNELS_H_
