// The secret Gaussian stream: ChaCha8 words through the Box-Muller transform.
//
// A group is 16 ChaCha blocks and gives 256 normals. Words 2k and 2k+1 of block j become normals
// 32k+j (cosine) and 32k+16+j (sine). Every instruction set, and the portable path, keep this
// order.
#pragma once

#include <cmath>

#include "cc_ops/core/chacha.h"
#include "cc_ops/core/execution.h"
#include "cc_ops/core/matrix.h"

namespace labelguard {

constexpr int kBlocks = 16, kGroup = 16 * kBlocks;
constexpr int kNoiseRounds = 8;

struct NoiseKey {
  KeyWords words;
  std::array<uint32_t, 2> nonce;
};

// A new key from the operating system. Throws if there is none to be had.
NoiseKey FreshKey();

// One key gives independent streams for the draws per element and per row.
enum class Stream : uint32_t { kElements, kRows };

std::vector<float> Normals(const NoiseKey& key, Stream stream, int64_t count, Isa isa);

// The uniform number in [0, 1] that a normal draw stands for.
inline double ToUniform(double normal) { return 0.5 * std::erfc(-normal * M_SQRT1_2); }

template <int N>
struct Vectors {
  typedef uint32_t Word __attribute__((vector_size(4 * N)));
  typedef int32_t Int __attribute__((vector_size(4 * N)));
  typedef float Float __attribute__((vector_size(4 * N)));
};

// The ChaCha input of group 0, with a column for each of its blocks.
struct GroupStart {
  GroupStart(const NoiseKey& key, Stream stream) {
    for (uint32_t j = 0; j < kBlocks; ++j) {
      const Block block =
          ChaChaStart(key.words, {j, static_cast<uint32_t>(stream), key.nonce[0], key.nonce[1]});
      for (int i = 0; i < 16; ++i) words[i][j] = block[i];
    }
  }

  // The blocks of `group` from column `j` on, as many as a Word has lanes.
  template <class Word>
  void Blocks(uint32_t group, int j, Word* out) const {
    typedef Word Alias __attribute__((may_alias));
    Word start[16];
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) start[i] = *reinterpret_cast<const Alias*>(&words[i][j]);
    start[12] += kBlocks * group;
    ChaChaBlock(start, kNoiseRounds, out);
  }

  alignas(64) uint32_t words[16][kBlocks];
};

// The scalar twin, on the C library's logarithm, sine and cosine.
inline void NormalGroup(Lanes<1>, const GroupStart& start, uint32_t group, float* out) {
  for (int j = 0; j < kBlocks; ++j) {
    uint32_t words[16];
    start.Blocks(group, j, words);
    for (int k = 0; k < 16; k += 2) {
      const float uniform = (static_cast<float>(words[k] >> 1) + 0.5f) * 0x1p-31f;
      const float radius = std::sqrt(-2 * std::log(uniform));
      const double angle = static_cast<int32_t>(words[k + 1]) * (M_PI * 0x1p-31);
      out[kBlocks * k + j] = radius * std::cos(angle);
      out[kBlocks * (k + 1) + j] = radius * std::sin(angle);
    }
  }
}

template <int N>
inline void NormalGroup(Lanes<N>, const GroupStart& start, uint32_t group, float* out) {
  using Word = typename Vectors<N>::Word;
  using Int = typename Vectors<N>::Int;
  using Float = typename Vectors<N>::Float;
  for (int j = 0; j < kBlocks; j += N) {
    Word words[16];
    start.Blocks(group, j, words);

    // One loop, so that the square roots run beside the polynomials.
#pragma GCC unroll 8
    for (int k = 0; k < 8; ++k) {
      // uniform = (1 + f) * 2^exponent, with 1 + f within a factor sqrt(2) of 1.
      constexpr int32_t kRootHalf = 0x3f3504f3;
      const Float uniform = __builtin_convertvector((Int)(words[2 * k] >> 1), Float) + 0.5f;
      const Int shifted = (Int)uniform - (kRootHalf + (31 << 23));
      const Float exponent = __builtin_convertvector(shifted >> 23, Float);
      const Float f = (Float)((shifted & 0x7fffff) + kRootHalf) - 1.f;
      Float log = f * 0.202683577f + -0.324687628f;  // A fit of -2 log(1 + f) / f.
      for (float c :
           {0.344941014f, -0.397970899f, 0.499401348f, -0.666702293f, 1.00000726f, -1.99999989f}) {
        log = log * f + c;
      }
      const Float square = exponent * static_cast<float>(-2 * M_LN2) + log * f;
      Float radius;
      for (int lane = 0; lane < N; ++lane) radius[lane] = std::sqrt(square[lane]);

      // The angle is x or x + pi, with |x| <= pi/2. These least-squares fits err by under 1e-6.
      const Word word = words[2 * k + 1];
      const Float x =
          __builtin_convertvector((Int)(word << 1), Float) * static_cast<float>(M_PI * 0x1p-32);
      const Float t = x * x;
      Float sine = t * -0.000183627486f + 0.00830628614f;
      for (float c : {-0.166648236f, 0.999996601f}) sine = sine * t + c;
      Float cosine = t * 2.31531742e-05f + -0.00138536669f;
      for (float c : {0.0416635789f, -0.499999051f, 0.999999953f}) cosine = cosine * t + c;
      const Float signed_radius = (Float)((Word)radius ^ ((word ^ (word << 1)) & 0x80000000));
      cosine *= signed_radius;
      sine *= signed_radius * x;
      std::memcpy(out + kBlocks * 2 * k + j, &cosine, sizeof cosine);
      std::memcpy(out + kBlocks * (2 * k + 1) + j, &sine, sizeof sine);
    }
  }
}

}  // namespace labelguard
