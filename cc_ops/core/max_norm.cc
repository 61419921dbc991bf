#include "cc_ops/core/max_norm.h"

#include <numeric>

#include "cc_ops/core/statistics.h"

namespace labelguard {
namespace {

// Raises `target` to the usual one if it is far below, as in a batch with no positive.
double Recall(double target, const std::vector<double>& sizes, double normal, double* memory) {
  double logs = 0, counted = 0, product = 1;
  for (double size : sizes) {
    if (size > 0) product *= size, ++counted;
    // A logarithm costs far more than a product, so it waits until the range runs short.
    if (product < 1e-100 || product > 1e100) logs += std::log(product), product = 1;
  }
  logs += std::log(product);
  const double typical = std::exp(logs / counted);
  double &last_rows = memory[0], &last_typical = memory[1], &last_usual = memory[2];
  const double usual = last_usual * UnitChange(typical / last_typical, sizes.size(), last_rows);
  const bool odd = target * kUnitJump < usual;
  last_rows = sizes.size();
  last_typical = typical;
  last_usual = usual == 0 ? target : usual * std::pow(target / usual, odd ? 0.001 : 0.3);
  return odd ? usual * (0.75 + 0.5 * ToUniform(normal)) : target;
}

}  // namespace

Report MaxNormNoise(const Matrix& gradients, const float* labels, const float* predictions,
                    const NoiseKey& key, double* memory, Execution execution, void* out) {
  const int64_t rows = gradients.rows, width = gradients.width;
  if (labels) CheckLabels(labels, rows);
  if (gradients.size() == 0) return {};
  const std::vector<double> squares = SquaredNorms(gradients, execution);
  std::vector<double> sizes(rows);
  double largest = 0, largest_positive = 0;
  for (int64_t i = 0; i < rows; ++i) {
    sizes[i] = predictions ? std::abs(double{predictions[i]} - labels[i]) : std::sqrt(squares[i]);
    if (!std::isfinite(sizes[i] + squares[i]) || (predictions && sizes[i] > 1)) {
      FillWithNan(gradients, out);
      return {};
    }
    // A prediction can round to its label while the gradient is not yet zero.
    if (predictions && sizes[i] == 0) sizes[i] = 0x1p-24;
    largest = std::max(largest, sizes[i]);
    if (labels && labels[i] == 1) largest_positive = std::max(largest_positive, sizes[i]);
  }

  const std::vector<float> normals = Normals(key, Stream::kRows, rows + 1, execution.isa);
  const double own = largest_positive > 0 ? largest_positive : largest;
  double target = memory && own > 0 ? Recall(own, sizes, normals.back(), memory) : own;
  if (rows == 1) target = std::max(target, 2 * own);  // Else a lone row would go out unchanged.

  double power = 0;
  std::vector<double> factors(rows);
  for (int64_t i = 0; i < rows; ++i) {
    const double variance = sizes[i] > 0 ? std::max(std::pow(target / sizes[i], 2) - 1, 0.0) : 0;
    factors[i] = 1 + std::sqrt(variance) * normals[i];
    power += variance * squares[i];
  }
  gradients.Visit([&](auto* in) {
    using T = Element<decltype(in)>;
    T* typed = static_cast<T*>(out);
    ForShards(execution, ShardCount(gradients.size()), rows,
              [&](auto, int, int64_t begin, int64_t end) {
                for (int64_t i = begin; i < end; ++i) {
                  // Only the factor of a tiny row is beyond float.
                  auto scale = [&](auto factor) {
#pragma omp simd
                    for (int64_t j = i * width; j < (i + 1) * width; ++j) {
                      Store(static_cast<Wide<T>>(in[j]) * factor, typed[j]);
                    }
                  };
                  std::abs(factors[i]) < 1e30 ? scale(static_cast<Wide<T>>(factors[i]))
                                              : scale(factors[i]);
                }
              });
  });
  const bool fallback = target != own || (labels && largest_positive == 0);
  return {power / std::accumulate(squares.begin(), squares.end(), 0.0), NAN,
          static_cast<double>(fallback)};
}

}  // namespace labelguard
