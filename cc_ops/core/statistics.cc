#include "cc_ops/core/statistics.h"

#include <cmath>
#include <numeric>
#include <stdexcept>

#include "cc_ops/core/rows.h"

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

// `sums` has a part of `stride` values for each class. Rows wait until four of a class can go in.
template <class T>
inline void AddByClass(const T* data, const float* labels, int64_t rows, int64_t width,
                       int64_t stride, double* sums) {
  const T* waiting[2][4];
  int count[2] = {};
  for (int64_t i = 0; i < rows; ++i) {
    const int k = labels[i] != 0;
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

// Each class's sum of `factor(row number, row) * row`. Shards are summed in double precision.
template <class Factor>
std::vector<double> SumByClass(const Matrix& gradients, const float* labels, Execution execution,
                               Factor factor) {
  const int64_t width = gradients.width;
  const int64_t stride = (width + 15) / 16 * 16;  // Whole cache lines, which threads do not share.
  const int shards = std::min<int64_t>(ShardCount(gradients.size()), gradients.rows / 128 + 1);
  std::vector<double> sums(2 * width);
  gradients.Visit([&](auto* data) {
    using Real = Wide<Element<decltype(data)>>;
    AlignedArray<Real> storage(2 * shards * stride);
    Real* parts = storage.data();
    ForShards(execution, shards, gradients.rows, [&](auto, int shard, int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const auto* row = data + i * width;
        AddScaled(row, static_cast<Real>(factor(i, row)), width,
                  &parts[(2 * shard + (labels[i] != 0)) * stride]);
      }
    });
    for (int part = 0; part < 2 * shards; ++part) {
      AddScaled(&parts[part * stride], 1.0, width, &sums[part % 2 * width]);
    }
  });
  return sums;
}

// Taking most of a longer row out of a sum would leave its rounding behind.
constexpr double kLeastFactorToTakeOut = 1.0 / 64;
// A spread below this share of the squared mean is the rounding of equal rows.
constexpr double kRounding = 2e-6;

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

Moments ClassStatistics(const Matrix& gradients, const float* labels, Execution execution) {
  const int64_t width = gradients.width;
  const int shards = std::min<int64_t>(ShardCount(gradients.size()), gradients.rows / 256 + 1);
  const int64_t stride = 2 * width + 8;  // Padded, so that threads share no cache line.
  std::vector<double> sums(2 * shards * stride);
  gradients.Visit([&](auto* data) {
    ForShards(execution, shards, gradients.rows, [&](auto, int shard, int64_t begin, int64_t end) {
      AddByClass(data + begin * width, labels + begin, end - begin, width, stride,
                 &sums[2 * shard * stride]);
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

RowSums::RowSums(const Matrix& gradients, const float* labels, Execution execution)
    : gradients_(gradients), labels_(labels), execution_(execution), lengths_(gradients.rows) {
  const int64_t width = gradients.width;
  sums_ = SumByClass(gradients, labels, execution, [&](int64_t i, const auto* row) {
    const double square = Dot(row, row, width);
    const bool fits_float = square > 1e-25 && square < 1e35;
    lengths_[i] = fits_float ? square : SquaredLength(row, width);
    return 1;
  });
  const bool spoilt = OutOfRange(gradients, std::reduce(lengths_.begin(), lengths_.end()));
  RunOn(execution.isa, [&](auto) {
    for (double& length : lengths_) length = std::sqrt(length);
  });
  if (spoilt) std::fill(lengths_.begin(), lengths_.end(), NAN);
}

Moments RowSums::Shortened(const std::vector<double>& factors) const {
  const int64_t rows = gradients_.rows, width = gradients_.width;
  double squares[2] = {}, positives = 0, least_factor = 1;
  for (int64_t i = 0; i < rows; ++i) {
    const double length = factors[i] * lengths_[i];
    squares[0] += (1 - labels_[i]) * (length * length);
    squares[1] += labels_[i] * (length * length);
    positives += labels_[i];
    least_factor = std::min(least_factor, factors[i]);
  }
  std::vector<double> sums = sums_;
  if (least_factor < kLeastFactorToTakeOut) {
    sums = SumByClass(gradients_, labels_, execution_,
                      [&](int64_t i, const auto*) { return factors[i]; });
  } else if (least_factor < 1) {
    gradients_.Visit([&](auto* data) {
      for (int64_t i = 0; i < rows; ++i) {
        double* sum = &sums[(labels_[i] != 0) * width];
        if (factors[i] < 1) AddScaled(data + i * width, factors[i] - 1, width, sum);
      }
    });
  }
  Moments moments;
  for (int k = 0; k < 2; ++k) {
    ClassMoments& m = moments[k];
    m.count = k ? positives : rows - positives;
    m.mean.assign(width, 0);
    if (m.count == 0) continue;
    AddScaled(&sums[k * width], 1 / m.count, width, m.mean.data());
    const double spread = squares[k] / m.count - m.Energy();
    m.variance = spread < kRounding * m.Energy() ? 0 : spread / width;
  }
  return moments;
}

}  // namespace labelguard
