// Running class statistics, for batches that hold too few rows of a class.
#pragma once

#include "cc_ops/core/statistics.h"

namespace labelguard {

// A class with fewer rows than this is topped up to it from earlier batches.
constexpr double kEnoughRows = 32;

// The layout of the memory; both class means follow the header. All zeros is a cold start.
enum MemorySlot { kLastRows, kRate, kWeight, kVariance = kWeight + 2, kHeader = kVariance + 2 };

inline int64_t ClassMemorySize(int64_t width) { return kHeader + 2 * width; }

Moments Remembered(const double* memory, int64_t width);

// Blends `moments` with the memory, stores the result, and returns the positive rate to solve for.
double TopUp(Moments& moments, double* memory);

}  // namespace labelguard
