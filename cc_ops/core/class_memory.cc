#include "cc_ops/core/class_memory.h"

#include "cc_ops/core/guard.h"

namespace labelguard {
namespace {

// Rows whose squared distance from the remembered mean passes this many times the remembered
// energy displace the memory: noise sized for the past would not hide them.
constexpr double kSurprise = 2;

void Blend(ClassMoments& batch, const ClassMoments& past) {
  if (batch.count == 0) {
    batch = past;
    return;
  }
  const size_t width = batch.mean.size();
  double shift = 0;
  for (size_t j = 0; j < width; ++j) shift += std::pow(batch.mean[j] - past.mean[j], 2);
  const double borrowed = std::clamp(kEnoughRows - batch.count, 0.0, past.count);
  double share = batch.count / (batch.count + borrowed);
  if (const double distance = shift + width * batch.variance; distance > 0) {
    share = std::max(share, 1 - kSurprise * past.Energy() / distance);
  }
  batch.variance = share * batch.variance + (1 - share) * (past.variance + share * shift / width);
  for (size_t j = 0; j < width; ++j) {
    batch.mean[j] = share * batch.mean[j] + (1 - share) * past.mean[j];
  }
  batch.count /= share;
}

}  // namespace

Moments Remembered(const double* memory, int64_t width) {
  Moments past;
  for (int k = 0; k < 2; ++k) {
    const double* mean = memory + kHeader + k * width;
    past[k] = {memory[kWeight + k], memory[kVariance + k], {mean, mean + width}};
  }
  return past;
}

double TopUp(Moments& moments, double* memory) {
  const int64_t width = moments[0].mean.size();
  const double rows = moments[0].count + moments[1].count;
  const bool enough = std::min(moments[0].count, moments[1].count) >= kEnoughRows;
  const double smoothed = (moments[1].count + 0.5) / (rows + 1);
  const double rate = enough               ? moments[1].count / rows
                      : memory[kRate] == 0 ? smoothed
                                           : 0.9 * memory[kRate] + 0.1 * smoothed;
  Moments past = Remembered(memory, width);
  const int common = moments[1].count > moments[0].count;
  const double unit = UnitChange(std::sqrt(moments[common].Energy() / past[common].Energy()), rows,
                                 memory[kLastRows]);
  memory[kLastRows] = rows;
  memory[kRate] = rate;
  for (int k = 0; k < 2; ++k) {
    past[k].variance *= unit * unit;
    for (double& x : past[k].mean) x *= unit;
    Blend(moments[k], past[k]);
    memory[kWeight + k] = std::min(moments[k].count, kEnoughRows);
    memory[kVariance + k] = moments[k].variance;
    std::copy_n(moments[k].mean.begin(), width, memory + kHeader + k * width);
  }
  // A class not yet seen is taken to mirror the other, as it does while predictions are near 0.5.
  if (ClassMoments& unseen = moments[1 - common]; unseen.count == 0) {
    unseen = moments[common];
    for (double& x : unseen.mean) x = -x;
  }
  return rate;
}

}  // namespace labelguard
