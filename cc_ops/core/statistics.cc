#include "cc_ops/core/statistics.h"

#include <cmath>
#include <numeric>
#include <stdexcept>

namespace labelguard {
namespace {

// Returns the squared length of `row`, and calls `visit(column, value)` on the way.
template <int N, class T, class Visit>
inline double ScanRow(Lanes<N>, const T* row, int64_t width, Visit visit) {
  constexpr int kParts = N == 1 ? 1 : 2 * N;
  double parts[kParts] = {};
  int64_t j = 0;
  for (; j + kParts <= width; j += kParts) {
#pragma omp simd
    for (int k = 0; k < kParts; ++k) {
      const double x = static_cast<Wide<T>>(row[j + k]);
      parts[k] += x * x;
      visit(j + k, x);
    }
  }
  double sum = 0;
  for (; j < width; ++j) {
    const double x = static_cast<Wide<T>>(row[j]);
    sum += x * x;
    visit(j, x);
  }
  for (int half = kParts / 2; half > 0; half /= 2) {
    for (int k = 0; k < half; ++k) parts[k] += parts[k + half];
  }
  return sum + parts[0];
}

// Whether a batch whose squares add up to `total` is beyond double precision.
bool OutOfRange(const Matrix& gradients, double total) {
  if (!(total < 1e280)) return true;
  if (total > 1e-280 || gradients.dtype != DType::kFloat64) return false;
  const auto* data = static_cast<const double*>(gradients.data);
  return std::any_of(data, data + gradients.size(), [](double x) { return x != 0; });
}

}  // namespace

double ClassMoments::Energy() const {
  return std::inner_product(mean.begin(), mean.end(), mean.begin(), variance * mean.size());
}

void CheckLabels(const float* labels, int64_t count) {
  if (!std::all_of(labels, labels + count, [](float y) { return y == 0 || y == 1; })) {
    throw std::invalid_argument(
        "Labels must be 0 or 1: not -1/+1, soft, NaN or of more than two classes. Convert them, "
        "and smooth labels inside the loss.");
  }
}

Moments ClassStatistics(const Matrix& gradients, const float* labels, Execution execution) {
  const int64_t width = gradients.width;
  const int shards = std::min<int64_t>(ShardCount(gradients.size()), gradients.rows / 64 + 1);
  const int64_t stride = width + 16;  // The column sums, the sum of squares, and cache padding.
  std::vector<double> sums(2 * shards * stride);
  gradients.Visit([&](auto* data) {
    ForShards(execution, shards, gradients.rows,
              [&](auto lanes, int shard, int64_t begin, int64_t end) {
                for (int64_t i = begin; i < end; ++i) {
                  double* sum = &sums[(2 * shard + (labels[i] != 0)) * stride];
                  sum[width] += ScanRow(lanes, data + i * width, width,
                                        [sum](int64_t j, double x) { sum[j] += x; });
                }
              });
  });

  Moments moments;
  moments[0].count = std::count(labels, labels + gradients.rows, 0.f);
  moments[1].count = gradients.rows - moments[0].count;
  double total = 0;
  for (int k = 0; k < 2; ++k) {
    ClassMoments& m = moments[k];
    m.mean.assign(width, 0);
    if (m.count == 0) continue;
    double squares = 0;
    for (int shard = 0; shard < shards; ++shard) {
      const double* sum = &sums[(2 * shard + k) * stride];
      for (int64_t j = 0; j < width; ++j) m.mean[j] += sum[j];
      squares += sum[width];
    }
    for (double& x : m.mean) x /= m.count;
    m.variance = std::max(squares / m.count - m.Energy(), 0.0) / width;
    total += squares;
  }
  if (OutOfRange(gradients, total)) moments[0].variance = moments[1].variance = NAN;
  return moments;
}

std::vector<double> SquaredNorms(const Matrix& gradients, Execution execution) {
  std::vector<double> norms(gradients.rows);
  const int64_t width = gradients.width;
  gradients.Visit([&](auto* data) {
    ForShards(execution, ShardCount(gradients.size()), gradients.rows,
              [&](auto lanes, int, int64_t begin, int64_t end) {
                for (int64_t i = begin; i < end; ++i) {
                  norms[i] = ScanRow(lanes, data + i * width, width, [](int64_t, double) {});
                }
              });
  });
  if (OutOfRange(gradients, std::accumulate(norms.begin(), norms.end(), 0.0))) {
    std::fill(norms.begin(), norms.end(), NAN);
  }
  return norms;
}

}  // namespace labelguard
