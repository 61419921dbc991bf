#include "cc_ops/core/clipping.h"

#include <algorithm>
#include <cmath>

namespace labelguard {
namespace {

// No row is longer than this many times the typical row of the class with the longer rows.
constexpr double kTimesTypical = 4;
// In the statistics, none is longer than this many times the typical row of its own class either.
constexpr double kTimesOwnTypical = 16;

// The lower median of positive values, or 0 of none. It narrows them down by their bits, which rank
// as they do, since a search by comparisons would mispredict half of its branches.
double Median(double* values, size_t count) {
  if (count == 0) return 0;
  constexpr int kBucketBits = 8;
  size_t rank = (count - 1) / 2;
  while (count > 16) {
    uint64_t least = UINT64_MAX, most = 0;
    for (size_t i = 0; i < count; ++i) {
      least = std::min(least, BitCast<uint64_t>(values[i]));
      most = std::max(most, BitCast<uint64_t>(values[i]));
    }
    if (least == most) return values[0];
    const int shift = std::max(64 - __builtin_clzll(most - least) - kBucketBits, 0);
    auto bucket_of = [&](double value) { return (BitCast<uint64_t>(value) - least) >> shift; };
    size_t sizes[1 << kBucketBits] = {}, bucket = 0, kept = 0;
    for (size_t i = 0; i < count; ++i) ++sizes[bucket_of(values[i])];
    while (rank >= sizes[bucket]) rank -= sizes[bucket++];
    for (size_t i = 0; i < count; ++i) {
      const double value = values[i];
      values[kept] = value;
      kept += bucket_of(value) == bucket;
    }
    count = kept;
  }
  std::nth_element(values, values + rank, values + count);
  return values[rank];
}

}  // namespace

Clipper::Clipper(const Matrix& gradients, const float* labels, Execution execution)
    : labels_(labels), sums_(gradients, labels, execution) {
  std::vector<double> of_class(gradients.rows);
  for (int k = 0; k < 2; ++k) {
    size_t count = 0;
    for (int64_t i = 0; i < gradients.rows; ++i) {
      // Rows of zeros, such as those with no sample weight, say nothing of what is typical.
      const double length = of_class[count] = sums_.lengths()[i];
      count += (labels[i] == k) & (length > 0);
    }
    typical_[k] = Median(of_class.data(), count);
  }
  length_limit_ = kTimesTypical * std::max(typical_[0], typical_[1]);
}

Moments Clipper::RobustMoments() const {
  double limits[2];
  for (int k = 0; k < 2; ++k) limits[k] = std::min(length_limit_, kTimesOwnTypical * typical_[k]);
  std::vector<double> factors = sums_.lengths();
  for (size_t i = 0; i < factors.size(); ++i) {
    factors[i] = Shortening(factors[i], limits[labels_[i] != 0]);
  }
  return sums_.Shortened(factors);
}

}  // namespace labelguard
