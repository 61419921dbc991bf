// sumKL noise with its floor.
#pragma once

#include "cc_ops/core/gaussian.h"
#include "cc_ops/core/guard.h"

namespace labelguard {

struct SumKlSettings {
  double sum_kl;       // The target, or 0 to use `power_scale`.
  double power_scale;  // The noise power, as a multiple of the squared gap between class means.
  double noise_floor;  // Variance added everywhere, as a multiple of the larger class variance.
  bool hardened =
      false;  // Also ties the floor to the gap, and clips the rows that would stand out.
};

// Writes the guarded batch to `out`, which may be the input itself. `memory` has ClassMemorySize
// values and is updated in place; if it is null, a batch of one class is an error.
// If any input is not finite, all of `out` is NaN and the memory is left alone.
Report SumKlNoise(const Matrix& gradients, const float* labels, const SumKlSettings& settings,
                  const NoiseKey& key, double* memory, Execution execution, void* out);

}  // namespace labelguard
