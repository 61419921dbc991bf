// The default sumKL guard's noise. It is set before the batch arrives, so its level shows no label
// of that batch, and one pass over memory clips, adds noise and measures for the next batch.
#pragma once

#include "cc_ops/core/gaussian.h"
#include "cc_ops/core/guard.h"

namespace labelguard {

// The memory has this many values, and then the rows' mean direction. All zeros is a cold start.
constexpr int64_t kPresetHeader = 5;

struct PresetMemory {
  double* values;
  bool has_heading;  // False for a cut whose width may change, which gets round noise.
};

// Writes the guarded batch to `out`, which may be the input itself, and updates the memory.
// `sum_kl` is this pass's share. `predictions` may be null; they are each row's chance of being
// positive, if its gradient is (p - y) J.
// If any input is not finite, all of `out` is NaN and the memory is left alone.
Report PresetNoise(const Matrix& gradients, const float* labels, const float* predictions,
                   double sum_kl, const NoiseKey& key, PresetMemory memory, Execution execution,
                   void* out);

}  // namespace labelguard
