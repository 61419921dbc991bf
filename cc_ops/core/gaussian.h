// The secret Gaussian stream: a cipher's words through the Box-Muller transform.
//
// A group is 16 rows of 16 words, and gives 256 normals. Words j of rows 2k and 2k+1 become normals
// 32k+j (cosine) and 32k+16+j (sine). With ChaCha8, column j is a block; every instruction set, and
// the portable path, keep this order. With AES, the group is 64 blocks in a row.
//
// Each pair of normals takes 63 bits. With many fewer, the pairs would lie on a lattice coarser
// than float32, against which a partner could test a guess of the clean gradient.
#pragma once

#include <cmath>
#include <optional>
#include <stdexcept>

#include "cc_ops/core/aes.h"
#include "cc_ops/core/chacha.h"
#include "cc_ops/core/execution.h"
#include "cc_ops/core/matrix.h"

namespace labelguard {

constexpr int kBlocks = 16, kGroup = 16 * kBlocks;
constexpr int kNoiseRounds = 8;

struct NoiseKey {
  KeyWords words;
  std::array<uint32_t, 2> nonce;
  // Whether the key may drive AES where that is faster. A key that must give the same noise on
  // every machine may not.
  bool allows_aes = false;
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
inline void BoxMuller(Lanes<1>, const uint32_t* words, float* out) {
  for (int k = 0; k < 16; k += 2) {
    const float uniform = (static_cast<float>(words[k] >> 1) + 0.5f) * 0x1p-31f;
    const float radius = std::sqrt(-2 * std::log(uniform));
    const double angle = static_cast<int32_t>(words[k + 1]) * (M_PI * 0x1p-31);
    out[kBlocks * k] = radius * std::cos(angle);
    out[kBlocks * (k + 1)] = radius * std::sin(angle);
  }
}

// values[i] = values[i] * x[i] + c, for each c in turn. The four chains hide each other's latency.
template <class Float>
inline void Horner(Float (&values)[4], const Float (&x)[4], std::initializer_list<float> terms) {
#pragma GCC unroll 8
  for (float c : terms) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) values[i] = values[i] * x[i] + c;
  }
}

// Turns N columns of a group into normals.
template <int N>
inline void BoxMuller(Lanes<N>, const typename Vectors<N>::Word* words, float* out) {
  using Word = typename Vectors<N>::Word;
  using Int = typename Vectors<N>::Int;
  using Float = typename Vectors<N>::Float;
  typedef Float Unaligned __attribute__((may_alias, aligned(4)));
  Float radius[8];
#pragma GCC unroll 2
  for (int k = 0; k < 8; k += 4) {
    // uniform = (1 + f) * 2^exponent, with 1 + f within a factor sqrt(2) of 1.
    constexpr int32_t kRootHalf = 0x3f3504f3;
    Float f[4], exponent[4], log[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const Float uniform = __builtin_convertvector((Int)(words[2 * (k + i)] >> 1), Float) + 0.5f;
      const Int shifted = (Int)uniform - (kRootHalf + (31 << 23));
      exponent[i] = __builtin_convertvector(shifted >> 23, Float);
      f[i] = (Float)((shifted & 0x7fffff) + kRootHalf) - 1.f;
      log[i] = f[i] * 0.202683577f + -0.324687628f;  // A fit of -2 log(1 + f) / f.
    }
    Horner(log, f,
           {0.344941014f, -0.397970899f, 0.499401348f, -0.666702293f, 1.00000726f, -1.99999989f});
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const Float square = exponent[i] * static_cast<float>(-2 * M_LN2) + log[i] * f[i];
      for (int lane = 0; lane < N; ++lane) radius[k + i][lane] = std::sqrt(square[lane]);
    }
  }
#pragma GCC unroll 2
  for (int k = 0; k < 8; k += 4) {
    // The angle is x or x + pi, with |x| <= pi/2. These least-squares fits err by under 1e-6.
    Float x[4], t[4], sine[4], cosine[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      x[i] = __builtin_convertvector((Int)(words[2 * (k + i) + 1] << 1), Float) *
             static_cast<float>(M_PI * 0x1p-32);
      t[i] = x[i] * x[i];
      sine[i] = t[i] * -0.000183627486f + 0.00830628614f;
      cosine[i] = t[i] * 2.31531742e-05f + -0.00138536669f;
    }
    Horner(sine, t, {-0.166648236f, 0.999996601f});
    Horner(cosine, t, {0.0416635789f, -0.499999051f, 0.999999953f});
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const Word word = words[2 * (k + i) + 1];
      const Float signed_radius =
          (Float)((Word)radius[k + i] ^ ((word ^ (word << 1)) & 0x80000000));
      *reinterpret_cast<Unaligned*>(out + kBlocks * 2 * (k + i)) = cosine[i] * signed_radius;
      *reinterpret_cast<Unaligned*>(out + kBlocks * (2 * (k + i) + 1)) =
          sine[i] * x[i] * signed_radius;
    }
  }
}

class NormalSource {
 public:
  NormalSource(const NoiseKey& key, Stream stream, Isa isa) : chacha_(key, stream) {
    // With AVX-512, ChaCha8 is the faster one.
    if (key.allows_aes && isa == Isa::kAvx2 && AesCounter::IsSupported()) {
      aes_.emplace(key.words.data(),
                   std::array{static_cast<uint32_t>(stream), key.nonce[0], key.nonce[1]});
    }
  }

  // Writes the kGroup normals of `group`.
  template <int N>
  void Draw(Lanes<N> lanes, uint32_t group, float* out) const {
    using Word = std::conditional_t<N == 1, uint32_t, typename Vectors<N>::Word>;
    typedef Word Alias __attribute__((may_alias));
    alignas(64) uint32_t encrypted[kGroup];
    if (aes_) aes_->Blocks(group * (kGroup / 4), kGroup / 4, encrypted);
    for (int j = 0; j < kBlocks; j += N) {
      Word words[16];
      if (aes_) {
#pragma GCC unroll 16
        for (int i = 0; i < 16; ++i)
          words[i] = *reinterpret_cast<Alias*>(encrypted + kBlocks * i + j);
      } else {
        chacha_.Blocks(group, j, words);
      }
      BoxMuller(lanes, words, out + j);
    }
  }

 private:
  GroupStart chacha_;
  std::optional<AesCounter> aes_;
};

// Reads runs of a stream for one thread, and draws each group once if they come in order.
template <class LanesN>
class NormalReader {
 public:
  NormalReader(const NormalSource& source, LanesN) : source_(source) {}

  // Calls `body(offset, count, normals)` on each part of the `length` draws from `start` on.
  template <class Body>
  void Read(int64_t start, int64_t length, Body body) {
    for (int64_t done = 0, count; done < length; done += count) {
      const int64_t group = (start + done) / kGroup, place = (start + done) % kGroup;
      if (group != drawn_) source_.Draw(LanesN{}, drawn_ = group, normals_);
      count = std::min(length - done, kGroup - place);
      body(done, count, normals_ + place);
    }
  }

 private:
  const NormalSource& source_;
  int64_t drawn_ = -1;
  alignas(64) float normals_[kGroup];
};

// The ciphers count their blocks in 32 bits.
inline void CheckStreamLength(int64_t normals) {
  if (normals >> 34) throw std::invalid_argument("The batch is too large. Split it.");
}

}  // namespace labelguard
