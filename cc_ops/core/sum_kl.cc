#include "cc_ops/core/sum_kl.h"

#include <optional>
#include <stdexcept>

#include "cc_ops/core/class_memory.h"
#include "cc_ops/core/clipping.h"
#include "cc_ops/core/rows.h"
#include "cc_ops/core/solver.h"

namespace labelguard {
namespace {

// While a class is topped up, both classes get up to this share of extra variance, at random.
// Otherwise the noise level would stand still exactly when a batch has no positive.
constexpr double kJitter = 0.5;

// Hardened, the floor is at least this share of the variance that the target needs along the gap.
constexpr double kGapFloor = 1.0 / 16;
// Hardened, rows lie within these multiples of sqrt(sumKL) standard deviations of the noise. Their
// squares add up to 1, so a row's two possible gradients are at most 2 sqrt(sumKL) apart.
constexpr double kReachAlong = 0.8, kReachAcross = 0.6;

struct NoiseShape {
  std::vector<double> direction;  // The unit gap.
  double spread[2];               // Standard deviation in every direction.
  double stretch[2];              // Further standard deviation along the gap.
  const Clipper* clipper = nullptr;
  Bounds bounds = {};
};

template <class T>
void AddNoise(const T* in, T* out, const Matrix& shape, const float* labels,
              const NoiseShape& noise, const float* row_normals, const NoiseKey& key,
              Execution execution) {
  using Real = Wide<T>;
  constexpr int kRowsAtOnce = 8;  // Their clips are worked out together, so that none waits.
  const int64_t width = shape.width;
  AlignedArray<Real> storage(width);
  Real* direction = storage.data();
  std::copy_n(noise.direction.begin(), width, direction);
  const NormalSource source(key, Stream::kElements, execution.isa);
  auto guard_rows = [&](auto lanes, int, int64_t begin, int64_t end) {
    NormalReader normals(source, lanes);
    for (int64_t first = begin; first < end; first += kRowsAtOnce) {
      const int rows = std::min<int64_t>(kRowsAtOnce, end - first);
      Clip clips[kRowsAtOnce];
      if (noise.clipper) {
        double projections[kRowsAtOnce];
        for (int r = 0; r < rows; ++r) {
          projections[r] = Dot(in + (first + r) * width, direction, width);
        }
        for (int r = 0; r < rows; ++r) {
          clips[r] = noise.clipper->Within(noise.bounds, first + r, projections[r]);
        }
      }
      for (int64_t row = first; row < first + rows; ++row) {
        const int k = labels[row] != 0;
        const Real factor = clips[row - first].factor, spread = noise.spread[k];
        const Real step = noise.stretch[k] * row_normals[row] + clips[row - first].shift;
        const int64_t start = row * width;
        if (row + kRowsAtOnce < end) Prefetch(in, out, start + kRowsAtOnce * width, width);
        normals.Read(start, width, [&](int64_t from, int64_t count, const float* z) {
#pragma GCC ivdep
#pragma GCC unroll 4
          for (int64_t j = from; j < from + count; ++j) {
            const Real kept = factor * static_cast<Real>(in[start + j]);
            Store(kept + (spread * z[j - from] + step * direction[j]), out[start + j]);
          }
        });
      }
    }
  };
  ForShards(execution, ShardCount(shape.size()), shape.rows, guard_rows);
}

// Where hardened rows must lie, given the least variance of the noise along the gap and across it.
Bounds RowBounds(const Moments& moments, const std::vector<double>& direction, double target,
                 double variance_along, double variance_across) {
  double centre = 0;
  for (size_t j = 0; j < direction.size(); ++j) {
    centre += (moments[0].mean[j] + moments[1].mean[j]) / 2 * direction[j];
  }
  const double along = kReachAlong * std::sqrt(target * variance_along);
  return {std::min(std::max(centre, -along), along), along,
          kReachAcross * std::sqrt(target * variance_across)};
}

}  // namespace

Report SumKlNoise(const Matrix& gradients, const float* labels, const SumKlSettings& settings,
                  const NoiseKey& key, double* memory, Execution execution, void* out) {
  CheckLabels(labels, gradients.rows);
  if (gradients.size() == 0) return {};
  CheckStreamLength(gradients.size());
  std::optional<Clipper> clipper;
  if (settings.hardened) clipper.emplace(gradients, labels, execution);
  Moments moments =
      clipper ? clipper->RobustMoments() : ClassStatistics(gradients, labels, execution);
  const double fewest = std::min(moments[0].count, moments[1].count);
  if (fewest == 0 && !memory) {
    throw std::invalid_argument(
        "sum_kl_noise needs both classes in the batch. Use the SumKLNoise layer, which remembers "
        "earlier batches.");
  }
  double rate = moments[1].count / gradients.rows;
  const double signal = (1 - rate) * moments[0].Energy() + rate * moments[1].Energy();
  if (!std::isfinite(signal)) {
    FillWithNan(gradients, out);
    return {};
  }
  if (memory && signal > 0) rate = TopUp(moments, memory);
  if (rate == 0 || rate == 1) rate = 0.5;  // One class, all zeros: any rate gives no noise.

  const int64_t width = gradients.width;
  NoiseShape noise{std::vector<double>(width), {}, {}};
  double gap_sq = 0;
  for (int64_t j = 0; j < width; ++j) {
    noise.direction[j] = moments[1].mean[j] - moments[0].mean[j];
    gap_sq += noise.direction[j] * noise.direction[j];
  }
  for (double& x : noise.direction) x = gap_sq > 0 ? x / std::sqrt(gap_sq) : 0;
  if (gap_sq == 0) noise.direction[0] = 1;

  const double target = settings.sum_kl > 0 ? settings.sum_kl : 1 / settings.power_scale;
  double floor = settings.noise_floor * std::max(moments[0].variance, moments[1].variance);
  if (settings.hardened) floor = std::max(floor, kGapFloor * gap_sq / target);
  const Problem problem = {{moments[0].variance + floor, moments[1].variance + floor},
                           static_cast<double>(width),
                           gap_sq,
                           rate};
  const Solution solution = settings.sum_kl > 0
                                ? SolveForSumKl(problem, settings.sum_kl)
                                : SolveForPower(problem, settings.power_scale * gap_sq);
  if (clipper) {
    const double least_along = floor + std::min(solution.along[0], solution.along[1]);
    noise.bounds = RowBounds(moments, noise.direction, target, least_along, floor);
    noise.clipper = &*clipper;
  }

  const std::vector<float> normals = Normals(key, Stream::kRows, gradients.rows + 1, execution.isa);
  const bool fallback = memory && fewest < kEnoughRows;
  const double jitter = fallback ? kJitter * ToUniform(normals.back()) : 0;
  const double more_spread = floor + jitter * std::max(problem.variance[0], problem.variance[1]);
  const double more_stretch = jitter * std::max(solution.along[0], solution.along[1]);
  for (int k = 0; k < 2; ++k) {
    noise.spread[k] = std::sqrt(solution.across[k] + more_spread);
    noise.stretch[k] =
        std::sqrt(std::max(solution.along[k] - solution.across[k], 0.0) + more_stretch);
  }
  gradients.Visit([&](auto* in) {
    AddNoise(in, static_cast<Element<decltype(in)>*>(out), gradients, labels, noise, normals.data(),
             key, execution);
  });
  const double power = solution.power + width * more_spread + more_stretch;
  return {power / signal, solution.sum_kl, static_cast<double>(fallback)};
}

}  // namespace labelguard
