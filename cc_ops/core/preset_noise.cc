// tf_labelguard/ops/_preset_noise.py is the twin in stock ops. docs/guards.md derives the budget.
#include "cc_ops/core/preset_noise.h"

#include <stdexcept>
#include <tuple>

#include "cc_ops/core/rows.h"
#include "cc_ops/core/statistics.h"

namespace labelguard {
namespace {

// How far apart a row's two possible gradients may lie, in typical gaps.
constexpr double kReachAlong = 1.3, kReachAcross = 0.75;
// The part of the pass's sumKL that each measurement spends.
constexpr double kForGap = 0.08, kForHeading = 0.13, kForRate = 0.03;
// The across part of a typical row, in gaps, where the noise is the same all round.
constexpr double kTypicalAcross = 2;
constexpr double kLeastRoundness = 0.25;
// Times the rows. Too little noise at first costs less than too much.
constexpr double kFirstGap = 1.0 / 8;
constexpr double kLeastUnexplained = 0.5;
constexpr double kRateMemory = 0.998;
// Added to the square of a row's across part, so that rounding cannot hide any of it.
constexpr double kRounding = 1e-4;

enum Slot { kGap, kAlignment, kPositives, kRows, kCountVariance };

// The noise and the clip of one batch. All of it comes from the memory.
struct Shape {
  Shape(const PresetMemory& memory, const Matrix& batch) : direction(batch.width) {
    const double* past = memory.values;
    gap = past[kGap] > 0 ? past[kGap] : kFirstGap / batch.rows;
    const double cosine = std::clamp(past[kAlignment], 1e-3, 1.0);
    roundness = std::sqrt(1 - cosine * cosine) / (cosine * kTypicalAcross);
    roundness = std::clamp(roundness, kLeastRoundness, 1.0);
    if (past[kRows] > 0) {
      const double doubt = std::min(std::sqrt(past[kCountVariance]) / past[kRows], 0.5);
      rate = std::min(std::max(past[kPositives] / past[kRows], doubt), 1 - doubt);
    }
    if (!memory.has_heading) return;
    const double* heading = past + kPresetHeader;
    const double length = std::sqrt(Dot(heading, heading, batch.width));
    if (length > 0) AddScaled(heading, 1 / length, batch.width, direction.data());
  }

  double gap;        // The distance between the two classes' mean gradients.
  double roundness;  // The noise's deviation across `direction`, over that along it.
  double rate = 0.5;
  std::vector<double> direction;
};

// The part of the gap that each row's gradient is expected to span, and the part that it may.
struct Misses {
  Misses(const float* labels, const float* predictions, int64_t rows, float rate)
      : expected(rows), allowed(rows) {
    if (!predictions) {
      // Once a model has settled, the gradients cancel, so the rarer class has the longer ones.
      for (int64_t i = 0; i < rows; ++i) {
        expected[i] = 0.8f * std::abs(rate - labels[i]);
        allowed[i] = std::abs(0.1f + 0.8f * rate - labels[i]);
      }
      return;
    }
    // The class means lie closer than one row's two gradients, by what the predictions explain.
    double sum = 0, spread = 0;
#pragma omp simd reduction(+ : sum, spread)
    for (int64_t i = 0; i < rows; ++i) {
      const float chance = std::min(std::max(predictions[i], 0.f), 1.f);
      allowed[i] = std::abs(chance - labels[i]);
      sum += chance, spread += chance * (1 - chance);
    }
    const double unexplained = spread > 0 ? spread / (sum * (1 - sum / rows)) : 0;
    const float stretch = 1 / std::max(unexplained, kLeastUnexplained);
    for (int64_t i = 0; i < rows; ++i) expected[i] = stretch * allowed[i];
  }

  std::vector<float> expected, allowed;
};

// What a batch tells of the next shape, before noise.
struct Measurement {
  double votes = 0;   // Each row adds from -1 to 1, by how it compares with its expected size.
  double energy = 0;  // Not finite if the batch is spoilt. Only the report reads it.
  std::vector<double> directions;
};

// Turns a row into `factor * row + shift * direction`.
struct RowClip {
  double factor, shift, vote, to_unit;
};

inline RowClip ClipRow(double square, double along, double expected, double allowed,
                       double roundness) {
  const double across = std::sqrt(std::max(square - along * along, 0.0) + kRounding * square);
  const double limit = kReachAcross * roundness * allowed, reach = kReachAlong * allowed;
  const double factor = limit / std::max(std::max(across, limit), 1e-300);
  const double size = std::max(std::abs(along), across * (1 / kTypicalAcross));
  const double counts = square > 0;
  return {counts * factor, std::min(std::max(along, -reach), reach) - factor * along,
          counts * (size - expected) / (size + expected + 1e-300),
          counts / std::sqrt(square + 1e-300)};
}

// A row's squared length and its projection, in double precision if float cannot square it.
template <class T, class Real>
inline std::pair<double, double> Project(const T* row, const Real* direction, int64_t width) {
  const double square = Dot(row, row, width);
  if (square > 1e-25 && square < 1e35) return {square, Dot(row, direction, width)};
  double exact = 0, along = 0, extent = 0;
  for (int64_t j = 0; j < width; ++j) {
    const double x = static_cast<Real>(row[j]);
    exact += x * x, along += x * direction[j], extent += std::abs(x);
  }
  return extent < 1e-37 ? std::pair(0.0, 0.0) : std::pair(exact, along);
}

template <class T>
Measurement GuardRows(const T* in, T* out, const Matrix& batch, const float* labels,
                      const Misses& misses, const Shape& shape, double deviation,
                      const float* row_normals, const NoiseKey& key, Execution execution) {
  using Real = Wide<T>;
  constexpr int kRowsAtOnce = 16;  // Their clips are worked out together, so that none waits.
  const int64_t width = batch.width;
  const int64_t stride = (width + 15) / 16 * 16;  // Whole cache lines, which threads do not share.
  const int shards = std::min<int64_t>(ShardCount(batch.size()), batch.rows / 32 + 1);
  AlignedArray<Real> storage((shards + 1) * stride);
  Real* direction = storage.data() + shards * stride;
  std::copy_n(shape.direction.begin(), width, direction);
  std::vector<Measurement> parts(shards);
  const Real spread = deviation * shape.roundness;
  const double stretch = deviation * std::sqrt(1 - shape.roundness * shape.roundness);
  const NormalSource source(key, Stream::kElements, execution.isa);

  ForShards(execution, shards, batch.rows, [&](auto lanes, int shard, int64_t begin, int64_t end) {
    NormalReader normals(source, lanes);
    Real* directions = storage.data() + shard * stride;
    double votes = 0, energy = 0;
    for (int64_t first = begin; first < end; first += kRowsAtOnce) {
      const int rows = std::min<int64_t>(kRowsAtOnce, end - first);
      double squares[kRowsAtOnce], alongs[kRowsAtOnce];
      Real factors[kRowsAtOnce], steps[kRowsAtOnce], signs[kRowsAtOnce];
      for (int r = 0; r < rows; ++r) {
        std::tie(squares[r], alongs[r]) = Project(in + (first + r) * width, direction, width);
      }
#pragma omp simd reduction(+ : votes, energy)
      for (int r = 0; r < rows; ++r) {
        const int64_t row = first + r;
        const RowClip clip = ClipRow(squares[r], alongs[r], shape.gap * misses.expected[row],
                                     shape.gap * misses.allowed[row], shape.roundness);
        factors[r] = clip.factor;
        steps[r] = clip.shift + stretch * row_normals[row];
        signs[r] = (2 * labels[row] - 1) * clip.to_unit;
        votes += clip.vote;
        energy += squares[r];
      }
      for (int r = 0; r < rows; ++r) {
        const int64_t start = (first + r) * width;
        const Real factor = factors[r], step = steps[r], sign = signs[r];
        if (first + r + kRowsAtOnce < end) Prefetch(in, out, start + kRowsAtOnce * width, width);
        normals.Read(start, width, [&](int64_t from, int64_t count, const float* z) {
#pragma GCC ivdep
#pragma GCC unroll 4
          for (int64_t j = from; j < from + count; ++j) {
            const Real x = in[start + j];
            directions[j] += sign * x;
            Store(factor * x + (spread * z[j - from] + step * direction[j]), out[start + j]);
          }
        });
      }
    }
    parts[shard].votes = votes, parts[shard].energy = energy;
  });

  Measurement whole{0, 0, std::vector<double>(width)};
  for (int shard = 0; shard < shards; ++shard) {
    whole.votes += parts[shard].votes, whole.energy += parts[shard].energy;
    AddScaled(storage.data() + shard * stride, 1.0, width, whole.directions.data());
  }
  return whole;
}

// One label moves the votes and the directions by at most 2, and the count by 1.
void Learn(const Measurement& batch, double rows, double positives, const Shape& shape,
           double sum_kl, const float* normals, PresetMemory memory) {
  double* past = memory.values;
  const double vote_noise = 2 / std::sqrt(kForGap * sum_kl);
  const double noisy_votes = batch.votes + vote_noise * normals[0];
  const double vote = std::clamp(noisy_votes / std::hypot(rows, 8 * vote_noise), -0.95, 0.95);
  past[kGap] = std::clamp(shape.gap * std::exp(0.6 * vote / (1 - vote * vote)), 1e-30, 1e30);

  const double count_noise = 1 / std::sqrt(kForRate * sum_kl);
  past[kPositives] = kRateMemory * past[kPositives] + positives + count_noise * normals[1];
  past[kRows] = kRateMemory * past[kRows] + rows;
  past[kCountVariance] =
      kRateMemory * kRateMemory * past[kCountVariance] + count_noise * count_noise;

  if (!memory.has_heading) return;
  const size_t width = shape.direction.size();
  const double heading_noise = 2 / std::sqrt(kForHeading * sum_kl);
  const double pace = std::clamp(0.02 * std::pow(rows / heading_noise, 2) / width, 0.002, 0.5);
  double alignment = 0;
  for (size_t j = 0; j < width; ++j) {
    const double measured = (batch.directions[j] + heading_noise * normals[2 + j]) / rows;
    alignment += measured * shape.direction[j];
    past[kPresetHeader + j] += pace * (measured - past[kPresetHeader + j]);
  }
  past[kAlignment] += pace * (alignment - past[kAlignment]);
}

}  // namespace

Report PresetNoise(const Matrix& gradients, const float* labels, const float* predictions,
                   double sum_kl, const NoiseKey& key, PresetMemory memory, Execution execution,
                   void* out) {
  const int64_t rows = gradients.rows, width = gradients.width;
  CheckLabels(labels, rows);
  if (!(sum_kl > 0)) throw std::invalid_argument("The share of sum_kl must be above 0.");
  if (gradients.size() == 0) return {};
  CheckStreamLength(gradients.size());
  const Shape shape(memory, gradients);
  const Misses misses(labels, predictions, rows, shape.rate);
  const std::vector<float> normals = Normals(key, Stream::kRows, rows + 2 + width, execution.isa);
  const double deviation = shape.gap / std::sqrt(sum_kl);
  Measurement batch;
  gradients.Visit([&](auto* in) {
    batch = GuardRows(in, static_cast<Element<decltype(in)>*>(out), gradients, labels, misses,
                      shape, deviation, normals.data(), key, execution);
  });
  if (!std::isfinite(batch.energy + batch.votes)) {
    FillWithNan(gradients, out);
    return {};
  }
  const double positives = std::count(labels, labels + rows, 1.f);
  Learn(batch, rows, positives, shape, sum_kl, &normals[rows], memory);
  const double power = deviation * deviation * (1 + (width - 1) * std::pow(shape.roundness, 2));
  return {power * rows / batch.energy, sum_kl, 0};
}

}  // namespace labelguard
