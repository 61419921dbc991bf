// What the two noise guards share.
#pragma once

#include <algorithm>
#include <cmath>

#include "cc_ops/core/matrix.h"

namespace labelguard {

// Aggregates about one guarded batch.
struct Report {
  double noise_power = NAN;  // As a multiple of the clean gradient's power.
  double sum_kl = NAN;
  double fallback = 0;  // 1 if the batch alone could not set the noise.
};

// A step of this factor in the gradient's size is a change of units, such as a new loss scale.
constexpr double kUnitJump = 4;

// The factor that brings remembered sizes to this batch's units, given how the typical row grew.
// Smaller steps are training's own, and say nothing of the rows that this batch lacks.
inline double UnitChange(double growth, double rows, double last_rows) {
  if (!(growth > 0) || !std::isfinite(growth)) return 1;
  const bool resized = std::max(rows, last_rows) > 1.25 * std::min(rows, last_rows);
  return resized || growth > kUnitJump || growth < 1 / kUnitJump ? growth : 1;
}

inline void FillWithNan(const Matrix& like, void* out) {
  like.Visit([&](auto* data) {
    using T = Element<decltype(data)>;
    for (int64_t i = 0; i < like.size(); ++i) Store(NAN, static_cast<T*>(out)[i]);
  });
}

}  // namespace labelguard
