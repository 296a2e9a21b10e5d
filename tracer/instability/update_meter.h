// Measures an optimizer's step: the norm of its gradients and its rate, and on
// a sampled step each module's share. Its methods throw what torch's ops throw.
// Not thread-safe.
#ifndef NANHOUND_TRACER_INSTABILITY_UPDATE_METER_H_
#define NANHOUND_TRACER_INSTABILITY_UPDATE_METER_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "absl/types/span.h"
#include "tracer/instability/history.h"
#include "tracer/instability/readings.h"
#include "tracer/session.h"

namespace nanhound {

class UpdateMeter {
 public:
  // The pointees must outlive it, and what it has queued.
  UpdateMeter(Readings* readings, History* history)
      : readings_(readings), history_(history) {}

  // The gradients that an optimizer gets may have been clipped. So this norm,
  // from before that, stands for all gradients until NoteLoss().
  void NoteNormBeforeClipping(const at::Tensor& norm);
  void NoteLoss();

  // `context` has the step. If that is sampled, `modules` names the module of
  // each parameter, and it holds the parameters until AfterUpdate().
  void BeforeUpdate(const Update& update, uint32_t optimizer,
                    const OpContext& context, std::vector<std::string> modules);
  void NoteSecondMoments(const SecondMoments& moments);
  void AfterUpdate();

 private:
  // A copy of all of them would double the weights' memory, so these are of
  // evenly spaced elements. The parameters of one device share two matrices,
  // with a row for each, so that a few kernels serve them all.
  struct Samples {
    std::vector<at::Tensor> parameters;
    std::vector<int64_t> elements;
    std::vector<std::string> modules;
    at::Tensor weights;
    at::Tensor gradients;
  };

  void ReadRate(const Update& update, const SeriesKey& key,
                const OpContext& context);
  void ReadGradients(const Update& update, const SeriesKey& key,
                     const OpContext& context, bool for_total,
                     const std::vector<std::string>& modules);
  void TakeSamples(const Update& update, std::vector<std::string> modules);

  Readings* const readings_;
  History* const history_;
  at::Tensor norm_before_clipping_;
  bool has_total_ = false;
  int64_t step_ = 0;
  std::vector<Samples> samples_;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_INSTABILITY_UPDATE_METER_H_
