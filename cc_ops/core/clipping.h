// Shortens rows that would stand out. docs/methods.md gives the reasons.
#pragma once

#include "cc_ops/core/statistics.h"

namespace labelguard {

// How far a row may lie from `centre` along a direction, and from zero across it.
struct Bounds {
  double centre, along, across;
};

// Turns a row into `factor * row + shift * direction`.
struct Clip {
  double factor = 1, shift = 0;
};

class Clipper {
 public:
  // `memory` is the class memory before this batch, or null.
  Clipper(const Matrix& gradients, const float* labels, const double* memory, Execution execution);

  // For each row, a factor of at most 1 with which it cannot sway its class's statistics.
  std::vector<double> FactorsForStatistics() const;

  // Each row's clip. Its two parts are clipped apart, so that one does not shrink the other.
  std::vector<Clip> ClipsWithin(Bounds bounds, const std::vector<double>& direction) const;

 private:
  double LengthLimit() const;

  Matrix gradients_;
  const float* labels_;
  Execution execution_;
  std::vector<double> lengths_;
  double typical_[2];  // Each class's typical length.
};

}  // namespace labelguard
