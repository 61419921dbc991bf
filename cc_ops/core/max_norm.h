// Max-norm alignment: Algorithms 5 and 6 of the label-leakage report.
#pragma once

#include "cc_ops/core/gaussian.h"
#include "cc_ops/core/guard.h"

namespace labelguard {

// The last batch's row count and typical row size, and the usual target. All zeros is a cold start.
constexpr int kMaxNormMemorySize = 3;

// Scales each row by a draw of mean 1 that lifts its expected squared size to the target's.
// The target is the largest row, or the largest positive if `labels` is not null. A row's size is
// its length, or |prediction - label| if `predictions` is not null. `memory` may be null, and `out`
// may be the input. If any input is not finite, all of `out` is NaN and the memory is left alone.
Report MaxNormNoise(const Matrix& gradients, const float* labels, const float* predictions,
                    const NoiseKey& key, double* memory, Execution execution, void* out);

}  // namespace labelguard
