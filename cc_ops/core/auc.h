// Exact rank AUC, as counts that can be pooled over batches and replicas.
#pragma once

#include <cstdint>

namespace labelguard {

struct PairCounts {
  double wins;   // Pairs in which the positive scores higher. A tie counts a half.
  double pairs;  // Positives times negatives; 0 if a score is NaN.
};

PairCounts CountPairs(const double* scores, const float* labels, int64_t count);

}  // namespace labelguard
