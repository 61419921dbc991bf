// Shortens rows that would stand out. docs/guards.md gives the reasons.
#pragma once

#include <algorithm>
#include <cmath>

#include "cc_ops/core/statistics.h"

namespace labelguard {

// How far a row may lie from `centre` along a direction, and from zero across it.
struct Bounds {
  double centre, along, across;
};

// 1 for a length that is NaN, so that the batch stays spoilt.
inline double Shortening(double length, double limit) {
  return length > limit ? limit / length : 1;
}

// Turns a row into `factor * row + shift * direction`.
struct Clip {
  double factor = 1, shift = 0;
};

class Clipper {
 public:
  Clipper(const Matrix& gradients, const float* labels, Execution execution);

  // The moments of the batch, with each row so short that it cannot sway its class's.
  Moments RobustMoments() const;

  // The clip of a row, given its projection on the direction. The two parts are clipped apart, so
  // that one does not shrink the other.
  Clip Within(Bounds bounds, int64_t row, double projection) const {
    // The whole row is shortened first, or rounding would leave a part of a huge one behind.
    const double whole = Shortening(sums_.lengths()[row], length_limit_);
    const double length = whole * sums_.lengths()[row], along = whole * projection;
    const double across_sq = length * length - along * along;
    const bool too_wide = across_sq > bounds.across * bounds.across;
    const double factor = too_wide ? bounds.across / std::sqrt(across_sq) : 1;
    const double kept =
        std::min(std::max(along, bounds.centre - bounds.along), bounds.centre + bounds.along);
    return {whole * factor, kept - factor * along};
  }

 private:
  const float* labels_;
  RowSums sums_;
  double typical_[2];  // Each class's typical length.
  double length_limit_;
};

}  // namespace labelguard
