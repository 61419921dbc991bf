// One-pass statistics of a batch, summed in double precision.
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

// Rows too short or too long to square in double precision give NaN, like rows that hold NaN.
// With `factors`, each row is multiplied by its own first.
Moments ClassStatistics(const Matrix& gradients, const float* labels, Execution execution,
                        const double* factors = nullptr);
std::vector<double> SquaredNorms(const Matrix& gradients, Execution execution);

}  // namespace labelguard
