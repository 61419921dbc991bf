#include "cc_ops/core/watch.h"

#include <cmath>
#include <functional>

#include "cc_ops/core/auc.h"
#include "cc_ops/core/rows.h"
#include "cc_ops/core/statistics.h"

namespace labelguard {
namespace {

constexpr double kClearSigmas = 4.5;
constexpr int64_t kLeastRows = 20, kRowsPerFarRow = 200;
// As multiples of the distance within which nine rows in ten lie.
constexpr double kFar = 8, kVeryFar = 25;
// Under this many values, starting a thread costs more than the thread saves.
constexpr int64_t kLeastForThreads = 1 << 20;

// A sum of absolute values, since the squares of a very large vector may overflow.
template <class T, class Real>
inline Real Distance(const T* row, const Real* mean, int64_t width) {
  constexpr int kParts = 8;
  typedef Real Part __attribute__((vector_size(kParts * sizeof(Real))));
  Part parts = {};
  int64_t j = 0;
  for (; j + kParts <= width; j += kParts) {
    Part x, centre;
    Load<Real>(row + j, x);
    Load<Real>(mean + j, centre);
    x -= centre;
    parts += x < 0 ? -x : x;
  }
  Real sum = ((parts[0] + parts[4]) + (parts[2] + parts[6])) +
             ((parts[1] + parts[5]) + (parts[3] + parts[7]));
  for (; j < width; ++j) sum += std::abs(static_cast<Real>(row[j]) - mean[j]);
  return sum;
}

std::vector<double> DistancesFromMean(const Matrix& embeddings, Isa isa) {
  const int64_t rows = embeddings.rows, width = embeddings.width;
  std::vector<double> distances(rows);
  embeddings.Visit([&](auto* data) {
    using Real = Wide<Element<decltype(data)>>;
    AlignedArray<Real> storage(width);
    Real* mean = storage.data();
    RunOn(isa, [&](auto) {
      for (int64_t i = 0; i < rows; ++i) AddScaled(data + i * width, Real{1} / rows, width, mean);
      for (int64_t i = 0; i < rows; ++i) {
        const Real sum = Distance(data + i * width, mean, width);
        distances[i] = sum == sum ? sum : 0;  // NaN has no place in an order.
      }
    });
  });
  return distances;
}

// Returns whether it marked any row.
bool MarkFarRows(const Matrix& embeddings, Isa isa, float* marks) {
  const int64_t rows = embeddings.rows;
  std::fill_n(marks, rows, 0.f);
  if (rows < kLeastRows) return false;
  const std::vector<double> distances = DistancesFromMean(embeddings, isa);
  std::vector<double> ordered = distances;
  const auto edge = ordered.begin() + rows / 10;
  std::nth_element(ordered.begin(), edge, ordered.end(), std::greater());
  const double radius = *edge;
  const int64_t far =
      std::count_if(ordered.begin(), edge, [&](double x) { return x > kFar * radius; });
  const bool many = far >= std::max<int64_t>(rows / kRowsPerFarRow, 2);
  if (!many && !(*std::max_element(ordered.begin(), edge) > kVeryFar * radius)) return false;
  for (int64_t i = 0; i < rows; ++i) marks[i] = distances[i] > kFar * radius;
  return true;
}

}  // namespace

std::vector<double> CountBatch(const Matrix& embeddings, const Matrix& clean, const Matrix& sent,
                               const float* labels, const double* report, Execution execution,
                               float* marks) {
  const int64_t rows = sent.rows;
  CheckLabels(labels, rows);
  if (sent.size() < kLeastForThreads) execution.threads = 1;
  std::vector<double> counts;
  for (const Matrix* gradients : {&sent, &clean}) {
    const PairCounts found = CountPairs(SquaredNorms(*gradients, execution).data(), labels, rows);
    const double margin = found.wins - found.pairs / 2;
    const bool clear =
        margin * margin > kClearSigmas * kClearSigmas * found.pairs * (rows + 1) / 12;
    counts.insert(counts.end(), {clear ? std::abs(margin) : 0, clear ? 0 : margin, found.pairs});
  }
  for (int k = 0; k < 3; ++k) counts.push_back(std::isfinite(report[k]) ? report[k] : 0);
  for (int k = 0; k < 3; ++k) counts.push_back(std::isfinite(report[k]));
  const bool gave_pairs = counts[2] > 0;
  counts.push_back(gave_pairs ? std::count(labels, labels + rows, 1.f) : 0);
  counts.push_back(gave_pairs ? rows : 0);
  counts.push_back(MarkFarRows(embeddings, execution.isa, marks));
  return counts;
}

}  // namespace labelguard
