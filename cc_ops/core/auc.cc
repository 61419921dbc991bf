#include "cc_ops/core/auc.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace labelguard {
namespace {

// How many of `sorted` (not empty) satisfy `before`. Scores defeat branch prediction, so no branch.
template <class Before>
size_t CountBefore(const std::vector<double>& sorted, Before before) {
  size_t base = 0;
  for (size_t size = sorted.size(); size > 1; size -= size / 2) {
    base += before(sorted[base + size / 2 - 1]) * (size / 2);
  }
  return base + before(sorted[base]);
}

}  // namespace

PairCounts CountPairs(const double* scores, const float* labels, int64_t count) {
  if (std::any_of(scores, scores + count, [](double x) { return std::isnan(x); })) return {0, 0};
  // Only the smaller class is sorted.
  const float rare = 2 * std::count(labels, labels + count, 1.f) <= count;
  std::vector<double> sorted;
  for (int64_t i = 0; i < count; ++i) {
    if (labels[i] == rare) sorted.push_back(scores[i]);
  }
  if (sorted.empty()) return {0, 0};
  std::sort(sorted.begin(), sorted.end());

  uint64_t twice_below = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (labels[i] == rare) continue;
    const double score = scores[i];
    const size_t below = CountBefore(sorted, [score](double x) { return x < score; });
    const bool tied = below < sorted.size() && sorted[below] == score;
    twice_below +=
        below + (tied ? CountBefore(sorted, [score](double x) { return x <= score; }) : below);
  }
  const double pairs = static_cast<double>(sorted.size()) * (count - sorted.size());
  return {rare ? pairs - twice_below / 2.0 : twice_below / 2.0, pairs};
}

}  // namespace labelguard
