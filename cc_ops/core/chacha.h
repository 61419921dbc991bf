// The ChaCha block function (Bernstein, "ChaCha, a variant of Salsa20"), on scalars or vectors.
#pragma once

#include <array>
#include <cstdint>

namespace labelguard {

using KeyWords = std::array<uint32_t, 8>;

template <int kBits, class Word>
inline void XorRotate(Word& x, const Word& y) {
  x ^= y;
  x = (x << kBits) | (x >> (32 - kBits));
}

template <class Word>
inline void QuarterRound(Word& a, Word& b, Word& c, Word& d) {
  XorRotate<16>(d, a += b);
  XorRotate<12>(b, c += d);
  XorRotate<8>(d, a += b);
  XorRotate<7>(b, c += d);
}

// `input` holds the four words of counter and nonce.
template <class Word>
inline void ChaChaBlock(const KeyWords& key, const Word* input, int rounds, Word* out) {
  constexpr uint32_t kConstants[4] = {0x61707865, 0x3320646e, 0x79622d32, 0x6b206574};
  Word start[16], x[16];
  for (int i = 0; i < 4; ++i) start[i] = Word{} + kConstants[i];
  for (int i = 0; i < 8; ++i) start[4 + i] = Word{} + key[i];
  for (int i = 0; i < 4; ++i) start[12 + i] = input[i];
  for (int i = 0; i < 16; ++i) x[i] = start[i];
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
