// The sumKL problem. docs/guards.md derives the closed forms.
#pragma once

namespace labelguard {

// Arrays are indexed by class: 0 is negative, 1 is positive.
struct Problem {
  double variance[2];  // Mean per coordinate.
  double dim;
  double mean_gap_sq;
  double positive_rate;
};

struct Solution {
  double along[2];   // Noise variance in the direction of the gap between the class means.
  double across[2];  // Noise variance in each other direction.
  double power;
  double sum_kl;
};

// The least noise power that brings sumKL down to `sum_kl`.
Solution SolveForSumKl(const Problem& problem, double sum_kl);

// The least sumKL that noise of this power can reach.
Solution SolveForPower(const Problem& problem, double power);

}  // namespace labelguard
