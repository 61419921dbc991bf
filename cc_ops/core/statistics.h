// One-pass statistics of a batch.
#pragma once

#include <array>
#include <vector>

#include "cc_ops/core/execution.h"
#include "cc_ops/core/matrix.h"

namespace labelguard {

struct ClassMoments {
  double count = 0;
  double variance = 0;  // Mean per coordinate, divided by the count.
  std::vector<double> mean;

  // The mean squared length of a row.
  double Energy() const;
};

using Moments = std::array<ClassMoments, 2>;

// Throws unless every label is 0 or 1.
void CheckLabels(const float* labels, int64_t count);

// These two sum in double precision.
// Rows too short or too long to square in double precision give NaN, like rows that hold NaN.
Moments ClassStatistics(const Matrix& gradients, const float* labels, Execution execution);
std::vector<double> SquaredNorms(const Matrix& gradients, Execution execution);

// Each row's length and each class's sum of rows, from one pass in the batch's own precision.
// That suffices where the noise has a floor tied to the gap, far above any rounding of a variance.
class RowSums {
 public:
  RowSums(const Matrix& gradients, const float* labels, Execution execution);

  const std::vector<double>& lengths() const { return lengths_; }

  // The moments of the batch with each row multiplied by its factor, which is at most 1.
  Moments Shortened(const std::vector<double>& factors) const;

 private:
  Matrix gradients_;
  const float* labels_;
  Execution execution_;
  std::vector<double> lengths_;
  std::vector<double> sums_;  // The negatives' columns, then the positives'.
};

}  // namespace labelguard
