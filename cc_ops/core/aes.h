// AES-128 in counter mode (FIPS 197), for processors that encrypt two blocks in one instruction.
#pragma once

#include <array>
#include <cstdint>

namespace labelguard {

class AesCounter {
 public:
  static constexpr int kBlocksAtOnce = 16;

  static bool IsSupported();

  // Block `n` is the encryption of the little-endian words (n, tail...).
  AesCounter(const uint32_t* key, const std::array<uint32_t, 3>& tail);

  // Writes four words for each of `count` blocks, which must be a multiple of kBlocksAtOnce.
  void Blocks(uint32_t first, int count, uint32_t* out) const;

 private:
  alignas(16) uint32_t round_keys_[11][4];
  std::array<uint32_t, 3> tail_;
};

}  // namespace labelguard
