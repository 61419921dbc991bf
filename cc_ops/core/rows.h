// Sums over one row, in the precision that the row is worked on.
#pragma once

#include <algorithm>
#include <vector>

#include "cc_ops/core/matrix.h"

namespace labelguard {

// Zeros that start on a cache line, so that no vector of them is split over two.
template <class T>
class AlignedArray {
 public:
  explicit AlignedArray(size_t size) : lines_(size / kPerLine + 1) {}

  T* data() { return reinterpret_cast<T*>(lines_.data()); }

 private:
  static constexpr size_t kPerLine = 64 / sizeof(T);
  struct alignas(64) Line {
    T values[kPerLine];
  };
  std::vector<Line> lines_;
};

template <class Real, class T, class Vector>
inline void Load(const T* values, Vector& out) {
  typedef Vector Unaligned __attribute__((may_alias, aligned(1)));
  if constexpr (std::is_same_v<T, Real>) {
    out = *reinterpret_cast<const Unaligned*>(values);
  } else {
    Real wide[sizeof out / sizeof(Real)];
#pragma omp simd
    for (size_t k = 0; k < sizeof out / sizeof(Real); ++k) wide[k] = values[k];
    std::memcpy(&out, wide, sizeof out);
  }
}

template <class A, class B>
inline Wide<A> Dot(const A* a, const B* b, int64_t width) {
  using Real = Wide<A>;
  constexpr int kParts = 16;  // Independent sums, so that no addition waits for the one before.
  typedef Real Part __attribute__((vector_size(kParts / 2 * sizeof(Real))));
  typedef Real Quarter __attribute__((vector_size(4 * sizeof(Real))));
  Part parts[2] = {};
  int64_t j = 0;
#pragma GCC unroll 2
  for (; j + kParts <= width; j += kParts) {
    for (int half = 0; half < 2; ++half) {
      Part x, y;
      Load<Real>(a + j + half * kParts / 2, x);
      Load<Real>(b + j + half * kParts / 2, y);
      parts[half] += x * y;
    }
  }
  const Part all = parts[0] + parts[1];
  const Quarter four =
      Quarter{all[0], all[1], all[2], all[3]} + Quarter{all[4], all[5], all[6], all[7]};
  Real sum = (four[0] + four[2]) + (four[1] + four[3]);
  for (; j < width; ++j) sum += static_cast<Real>(a[j]) * static_cast<Real>(b[j]);
  return sum;
}

// Asks for a later row of the input and the output, to arrive while normals are being drawn.
template <class T>
inline void Prefetch(const T* in, T* out, int64_t start, int64_t width) {
  for (int64_t j = 0; j < std::min<int64_t>(width, 256); j += 64 / sizeof(T)) {
    __builtin_prefetch(in + start + j);
    __builtin_prefetch(out + start + j, 1);
  }
}

// sums += factor * row
template <class T, class Real>
inline void AddScaled(const T* row, Real factor, int64_t width, Real* sums) {
#pragma GCC ivdep
#pragma GCC unroll 4
  for (int64_t j = 0; j < width; ++j) sums[j] += factor * static_cast<Wide<T>>(row[j]);
}

}  // namespace labelguard
