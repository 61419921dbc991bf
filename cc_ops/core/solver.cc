#include "cc_ops/core/solver.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace labelguard {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Variances after noise. The class with less variance has `a` along the gap and `e` across it.
// The other has `b` along it, and gets no noise across.
struct Totals {
  double a, b, e;
};

double Divide(double x, double y) { return x == 0 ? 0 : x / y; }
double Mismatch(double x, double y) { return Divide(x - y, x) * Divide(x - y, y); }

// The problem in units of its largest term, with the classes ordered by variance.
struct Scaled {
  explicit Scaled(const Problem& p)
      : quiet(p.variance[1] < p.variance[0]),
        unit(std::max({p.variance[0], p.variance[1], p.mean_gap_sq})),
        low(Divide(p.variance[quiet], unit)),
        high(Divide(p.variance[1 - quiet], unit)),
        c(Divide(p.mean_gap_sq, unit)),
        others(p.dim - 1),
        w_low(quiet ? p.positive_rate : 1 - p.positive_rate),
        w_high(1 - w_low) {}

  double Across(double e) const { return others > 0 ? others * Mismatch(e, high) : 0; }
  double Power(Totals t) const {
    return w_low * (t.a - low + others * (t.e - low)) + w_high * (t.b - high);
  }
  double SumKl(Totals t) const {
    return (Across(t.e) + Mismatch(t.a, t.b) + Divide(c, t.a) + Divide(c, t.b)) / 2;
  }

  Solution Unscale(Totals t) const {
    Solution s{};
    s.along[quiet] = std::max(t.a - low, 0.0) * unit;
    s.across[quiet] = std::max(t.e - low, 0.0) * unit;
    s.along[1 - quiet] = std::max(t.b - high, 0.0) * unit;
    s.power = std::max(Power(t), 0.0) * unit;
    s.sum_kl = SumKl(t);
    return s;
  }

  int quiet;
  double unit, low, high, c, others, w_low, w_high;
};

// Golden-section search on [left, right], ends included. Ties go to the right, where all is finite.
template <class Cost>
double ArgMin(double left, double right, Cost cost) {
  constexpr double kRatio = 0.6180339887498949;
  const double first = left, last = right;
  double x = right - kRatio * (right - left), y = left + kRatio * (right - left);
  double cost_x = cost(x), cost_y = cost(y);
  for (int step = 0; step < 60 && left < right; ++step) {
    if (cost_x < cost_y) {
      right = y, y = x, cost_y = cost_x;
      cost_x = cost(x = right - kRatio * (right - left));
    } else {
      left = x, x = y, cost_x = cost_y;
      cost_y = cost(y = left + kRatio * (right - left));
    }
  }
  for (double end : {last, first}) {
    if (const double at_end = cost(end); at_end <= cost_y) y = end, cost_y = at_end;
  }
  return y;
}

// With one variance along the gap fixed at `x`, the least other one in budget and not below
// `least`.
double OtherVariance(double x, double least, double c, double budget) {
  const double slack = budget * x - c;
  const double discriminant = slack * slack + 4 * x * (slack - c);
  if (discriminant < 0 || slack + 2 * x <= 0) return kInfinity;
  const double upper = (slack + 2 * x + std::sqrt(discriminant)) / 2;
  return least <= upper ? std::max(x * (x + c) / upper, least) : kInfinity;
}

// The cheapest (a, b) for this `e`. They lie inside a hyperbola: at its tangent, or on a bound.
Totals CheapestAlong(const Scaled& p, double e, double sum_kl) {
  const double budget = 2 * sum_kl - p.Across(e);
  if (!(budget > 0)) return {kInfinity, kInfinity, e};
  const double tilt = p.w_low - p.w_high;
  const double root = std::sqrt((budget + 4) * (budget + 4 - tilt * tilt * budget));
  const double mean = p.c / budget * (1 + (budget + 4) / root), shift = p.c * tilt / root;
  if (mean - shift >= e && mean + shift >= p.high) return {mean - shift, mean + shift, e};
  const Totals on_b = {OtherVariance(p.high, e, p.c, budget), p.high, e};
  const Totals on_a = {e, OtherVariance(e, p.high, p.c, budget), e};
  return p.Power(on_b) <= p.Power(on_a) ? on_b : on_a;
}

// The (a, b) of least sumKL that spend what `e` leaves of the power.
Totals BestAlong(const Scaled& p, double e, double power) {
  const double total = power + p.w_low * (p.low - p.others * (e - p.low)) + p.w_high * p.high;
  const double for_a = std::sqrt(p.w_low * (total / p.w_high + p.c));
  const double for_b = std::sqrt(p.w_high * (total / p.w_low + p.c));
  const double free = Divide(total * for_a, p.w_low * (for_a + for_b));
  const double a = std::max(e, std::min(free, (total - p.w_high * p.high) / p.w_low));
  return {a, std::max((total - p.w_low * a) / p.w_high, p.high), e};
}

}  // namespace

Solution SolveForSumKl(const Problem& problem, double sum_kl) {
  const Scaled p(problem);
  if (const Totals none = {p.low, p.high, p.low}; p.SumKl(none) <= sum_kl) return p.Unscale(none);
  double e = p.low;
  if (p.others > 0) {
    const double h = sum_kl / p.others;  // Below `least`, the mismatch across spends the budget.
    const double least = std::max(p.low, p.high / (1 + h + std::sqrt(h * (h + 2))));
    e = ArgMin(least, p.high, [&](double x) { return p.Power(CheapestAlong(p, x, sum_kl)); });
  }
  return p.Unscale(CheapestAlong(p, e, sum_kl));
}

Solution SolveForPower(const Problem& problem, double power) {
  const Scaled p(problem);
  if (p.unit == 0) return {};
  power /= p.unit;
  const double most = p.others > 0 ? p.low + power / (p.w_low * problem.dim) : p.low;
  const double e = ArgMin(p.low, std::min(most, p.high),
                          [&](double x) { return p.SumKl(BestAlong(p, x, power)); });
  return p.Unscale(BestAlong(p, e, power));
}

}  // namespace labelguard
