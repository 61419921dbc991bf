#include "cc_ops/core/aes.h"

#include <algorithm>
#include <cstdlib>

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>
#endif

namespace labelguard {

#if defined(__x86_64__)

bool AesCounter::IsSupported() {
  static const bool supported = [] {
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("aes") &&
           __get_cpuid_count(7, 0, &a, &b, &c, &d) && (c & bit_VAES);
  }();
  return supported;
}

namespace {

// The S-box on each byte, by the instruction: a table would show the key in its timing.
__attribute__((target("aes"))) uint32_t SubWord(uint32_t word) {
  return _mm_cvtsi128_si32(_mm_aesenclast_si128(_mm_set1_epi32(word), _mm_setzero_si128()));
}

}  // namespace

AesCounter::AesCounter(const uint32_t* key, const std::array<uint32_t, 3>& tail) : tail_(tail) {
  constexpr uint32_t kRoundConstants[10] = {1, 2, 4, 8, 16, 32, 64, 128, 0x1b, 0x36};
  std::copy_n(key, 4, round_keys_[0]);
  for (int round = 0; round < 10; ++round) {
    const uint32_t last = round_keys_[round][3];
    uint32_t word = SubWord(last >> 8 | last << 24) ^ kRoundConstants[round];
    for (int i = 0; i < 4; ++i) round_keys_[round + 1][i] = word ^= round_keys_[round][i];
  }
}

__attribute__((target("avx2,vaes"))) void AesCounter::Blocks(uint32_t first, int count,
                                                             uint32_t* out) const {
  constexpr int kPairs = kBlocksAtOnce / 2;
  const auto* keys = reinterpret_cast<const __m128i*>(round_keys_);
  __m256i counter = _mm256_setr_epi32(first, tail_[0], tail_[1], tail_[2], first + 1, tail_[0],
                                      tail_[1], tail_[2]);
  for (int done = 0; done < count; done += kBlocksAtOnce) {
    __m256i pairs[kPairs];
    for (__m256i& pair : pairs) {
      pair = counter ^ _mm256_broadcastsi128_si256(keys[0]);
      counter = _mm256_add_epi32(counter, _mm256_setr_epi32(2, 0, 0, 0, 2, 0, 0, 0));
    }
    for (int round = 1; round < 10; ++round) {
      const __m256i key = _mm256_broadcastsi128_si256(keys[round]);
      for (__m256i& pair : pairs) pair = _mm256_aesenc_epi128(pair, key);
    }
    for (int i = 0; i < kPairs; ++i) {
      _mm256_storeu_si256(
          reinterpret_cast<__m256i*>(out + 4 * done) + i,
          _mm256_aesenclast_epi128(pairs[i], _mm256_broadcastsi128_si256(keys[10])));
    }
  }
}

#else

bool AesCounter::IsSupported() { return false; }
AesCounter::AesCounter(const uint32_t*, const std::array<uint32_t, 3>&) { std::abort(); }
void AesCounter::Blocks(uint32_t, int, uint32_t*) const { std::abort(); }

#endif

}  // namespace labelguard
