#include "cc_ops/core/statistics.h"

#include <cmath>
#include <numeric>
#include <stdexcept>

namespace labelguard {
namespace {

template <class T>
inline double SquaredLength(const T* row, int64_t width) {
  constexpr int kParts = 16;  // Independent sums, so that no addition waits for the one before.
  double parts[kParts] = {}, sum = 0;
  int64_t j = 0;
  for (; j + kParts <= width; j += kParts) {
#pragma omp simd
    for (int k = 0; k < kParts; ++k) {
      const double x = static_cast<Wide<T>>(row[j + k]);
      parts[k] += x * x;
    }
  }
  for (; j < width; ++j) sum += std::pow(static_cast<double>(static_cast<Wide<T>>(row[j])), 2);
  for (int k = 0; k < 4; ++k) sum += (parts[k] + parts[k + 4]) + (parts[k + 8] + parts[k + 12]);
  return sum;
}

// Adds `kRows` rows to the column sums, and their squares to the `width` values after those.
template <int kRows, class T>
inline void AddRows(const T* const* rows, int64_t width, double* sums) {
#pragma omp simd
  for (int64_t j = 0; j < width; ++j) {
    double sum = sums[j], squares = sums[width + j];
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      const double x = static_cast<Wide<T>>(rows[r][j]);
      sum += x;
      squares += x * x;
    }
    sums[j] = sum;
    sums[width + j] = squares;
  }
}

template <class T>
inline void AddScaledRow(const T* row, double factor, int64_t width, double* sums) {
#pragma omp simd
  for (int64_t j = 0; j < width; ++j) {
    const double x = factor * static_cast<Wide<T>>(row[j]);
    sums[j] += x;
    sums[width + j] += x * x;
  }
}

// `sums` has a part of `stride` values for each class. Rows wait until four of a class can go in.
template <class T>
inline void AddByClass(const T* data, const float* labels, const double* factors, int64_t rows,
                       int64_t width, int64_t stride, double* sums) {
  const T* waiting[2][4];
  int count[2] = {};
  for (int64_t i = 0; i < rows; ++i) {
    const int k = labels[i] != 0;
    if (factors && factors[i] != 1) {
      AddScaledRow(data + i * width, factors[i], width, sums + k * stride);
      continue;
    }
    waiting[k][count[k]] = data + i * width;
    if (++count[k] == 4) {
      const T* const four[4] = {waiting[k][0], waiting[k][1], waiting[k][2], waiting[k][3]};
      AddRows<4>(four, width, sums + k * stride);
      count[k] = 0;
    }
  }
  for (int k = 0; k < 2; ++k) {
    for (int r = 0; r < count[k]; ++r) AddRows<1>(&waiting[k][r], width, sums + k * stride);
  }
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
  int bad = 0;
  for (int64_t i = 0; i < count; ++i) bad |= (labels[i] != 0) & (labels[i] != 1);
  if (bad) {
    throw std::invalid_argument(
        "Labels must be 0 or 1: not -1/+1, soft, NaN or of more than two classes. Convert them, "
        "and smooth labels inside the loss.");
  }
}

Moments ClassStatistics(const Matrix& gradients, const float* labels, Execution execution,
                        const double* factors) {
  const int64_t width = gradients.width;
  const int shards = std::min<int64_t>(ShardCount(gradients.size()), gradients.rows / 256 + 1);
  const int64_t stride = 2 * width + 8;  // Padded, so that threads share no cache line.
  std::vector<double> sums(2 * shards * stride);
  gradients.Visit([&](auto* data) {
    ForShards(execution, shards, gradients.rows, [&](auto, int shard, int64_t begin, int64_t end) {
      AddByClass(data + begin * width, labels + begin, factors ? factors + begin : nullptr,
                 end - begin, width, stride, &sums[2 * shard * stride]);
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
      squares = std::accumulate(sum + width, sum + 2 * width, squares);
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
              [&](auto, int, int64_t begin, int64_t end) {
                for (int64_t i = begin; i < end; ++i) {
                  norms[i] = SquaredLength(data + i * width, width);
                }
              });
  });
  if (OutOfRange(gradients, std::accumulate(norms.begin(), norms.end(), 0.0))) {
    std::fill(norms.begin(), norms.end(), NAN);
  }
  return norms;
}

}  // namespace labelguard
