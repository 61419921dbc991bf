// The ChaCha block function (Bernstein, "ChaCha, a variant of Salsa20"), on scalars or vectors.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace labelguard {

using KeyWords = std::array<uint32_t, 8>;

template <int kBits, class Word>
inline void XorRotate(Word& x, const Word& y) {
  x ^= y;
#if defined(__GNUC__) && !defined(__clang__)
  // With AVX2 a rotation by whole bytes is one shuffle. Clang finds this by itself.
  if constexpr (sizeof(Word) == 32 && kBits % 8 == 0) {
    typedef uint8_t Bytes __attribute__((vector_size(32)));
    typedef uint32_t Words __attribute__((vector_size(32)));
    constexpr Words kPlaces = {0x03020100, 0x07060504, 0x0b0a0908, 0x0f0e0d0c,
                               0x13121110, 0x17161514, 0x1b1a1918, 0x1f1e1d1c};
    x = (Word)__builtin_shuffle((Bytes)x, (Bytes)((kPlaces << kBits) | (kPlaces >> (32 - kBits))));
    return;
  }
#endif
  x = (x << kBits) | (x >> (32 - kBits));
}

template <class Word>
inline void QuarterRound(Word& a, Word& b, Word& c, Word& d) {
  XorRotate<16>(d, a += b);
  XorRotate<12>(b, c += d);
  XorRotate<8>(d, a += b);
  XorRotate<7>(b, c += d);
}

using Block = std::array<uint32_t, 16>;

// `input` holds the four words of counter and nonce.
inline Block ChaChaStart(const KeyWords& key, const std::array<uint32_t, 4>& input) {
  Block start = {0x61707865, 0x3320646e, 0x79622d32, 0x6b206574};
  std::copy(key.begin(), key.end(), start.begin() + 4);
  std::copy(input.begin(), input.end(), start.begin() + 12);
  return start;
}

template <class Word>
inline void ChaChaBlock(const Word* start, int rounds, Word* out) {
  Word x[16];
#pragma GCC unroll 16
  for (int i = 0; i < 16; ++i) x[i] = start[i];
#pragma GCC unroll 4
  for (int round = 0; round < rounds; round += 2) {
    QuarterRound(x[0], x[4], x[8], x[12]);
    QuarterRound(x[1], x[5], x[9], x[13]);
    QuarterRound(x[2], x[6], x[10], x[14]);
    QuarterRound(x[3], x[7], x[11], x[15]);
    QuarterRound(x[0], x[5], x[10], x[15]);
    QuarterRound(x[1], x[6], x[11], x[12]);
    QuarterRound(x[2], x[7], x[8], x[13]);
    QuarterRound(x[3], x[4], x[9], x[14]);
  }
  for (int i = 0; i < 16; ++i) out[i] = x[i] + start[i];
}

}  // namespace labelguard
