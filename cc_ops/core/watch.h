// The monitor's figures for one batch. tf_labelguard/monitor/_recorder.py has the stock-op twin.
#pragma once

#include <vector>

#include "cc_ops/core/execution.h"
#include "cc_ops/core/matrix.h"

namespace labelguard {

constexpr int kCountFields = 15;

// Returns the fields of the twin's `Counts`, in order. `report` has the guard's three figures.
// `marks` gets 1 for each row that the embeddings single out, and 0 for the others.
std::vector<double> CountBatch(const Matrix& embeddings, const Matrix& clean, const Matrix& sent,
                               const float* labels, const double* report, Execution execution,
                               float* marks);

}  // namespace labelguard
