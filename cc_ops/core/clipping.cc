#include "cc_ops/core/clipping.h"

#include <algorithm>
#include <cmath>

#include "cc_ops/core/class_memory.h"

namespace labelguard {
namespace {

// No row is longer than this many times the typical row of the class with the longer rows.
constexpr double kTimesTypical = 4;
// In the statistics, none is longer than this many times the typical row of its own class either.
constexpr double kTimesOwnTypical = 16;

// The lower median, or 0 of no values.
double Median(std::vector<double>& values) {
  if (values.empty()) return 0;
  const auto middle = values.begin() + (values.size() - 1) / 2;
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

// 1 for a length that is NaN, so that the batch stays spoilt.
double Shortening(double length, double limit) { return length > limit ? limit / length : 1; }

}  // namespace

Clipper::Clipper(const Matrix& gradients, const float* labels, const double* memory,
                 Execution execution)
    : gradients_(gradients),
      labels_(labels),
      execution_(execution),
      lengths_(SquaredNorms(gradients, execution)) {
  std::vector<double> by_class[2];
  for (size_t i = 0; i < lengths_.size(); ++i) {
    lengths_[i] = std::sqrt(lengths_[i]);
    // Rows of zeros, such as those with no sample weight, say nothing of what is typical.
    if (lengths_[i] > 0) by_class[labels[i] != 0].push_back(lengths_[i]);
  }
  for (int k = 0; k < 2; ++k) typical_[k] = Median(by_class[k]);
  if (!memory) return;
  // A few rows cannot outvote a huge one, so a rare class takes its remembered size.
  const Moments past = Remembered(memory, gradients.width);
  const int common = by_class[1].size() > by_class[0].size();
  const double growth = std::max(typical_[common] / std::sqrt(past[common].Energy()), 1.0);
  for (int k = 0; k < 2; ++k) {
    const double expected = std::sqrt(past[k].Energy()) * growth;
    if (by_class[k].size() < kEnoughRows && expected > 0 && std::isfinite(expected)) {
      typical_[k] = expected;
    }
  }
}

double Clipper::LengthLimit() const { return kTimesTypical * std::max(typical_[0], typical_[1]); }

std::vector<double> Clipper::FactorsForStatistics() const {
  std::vector<double> factors(lengths_.size());
  for (size_t i = 0; i < lengths_.size(); ++i) {
    const double limit = std::min(LengthLimit(), kTimesOwnTypical * typical_[labels_[i] != 0]);
    factors[i] = Shortening(lengths_[i], limit);
  }
  return factors;
}

std::vector<Clip> Clipper::ClipsWithin(Bounds bounds, const std::vector<double>& direction) const {
  std::vector<Clip> clips(gradients_.rows);
  const int64_t width = gradients_.width;
  const double limit = LengthLimit();
  const double always_within =
      std::min({limit, bounds.along - std::abs(bounds.centre), bounds.across});
  gradients_.Visit([&](auto* data) {
    using Real = Wide<Element<decltype(data)>>;
    auto clip_rows = [&](auto, int, int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        if (lengths_[i] <= always_within) continue;
        double projection = 0;
#pragma omp simd reduction(+ : projection)
        for (int64_t j = 0; j < width; ++j) {
          projection += static_cast<Real>(data[i * width + j]) * direction[j];
        }
        // The whole row is shortened first, or rounding would leave a part of a huge one behind.
        const double whole = Shortening(lengths_[i], limit);
        const double length = whole * lengths_[i], along = whole * projection;
        const double across = std::sqrt(std::max(length * length - along * along, 0.0));
        const double factor = Shortening(across, bounds.across);
        const double kept =
            std::min(std::max(along, bounds.centre - bounds.along), bounds.centre + bounds.along);
        clips[i] = {whole * factor, kept - factor * along};
      }
    };
    ForShards(execution_, ShardCount(gradients_.size()), gradients_.rows, clip_rows);
  });
  return clips;
}

}  // namespace labelguard
