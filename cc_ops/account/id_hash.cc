#include "cc_ops/account/id_hash.h"

#include <algorithm>
#include <cstring>

namespace labelguard {
namespace {

constexpr size_t kBlockBytes = 128;
constexpr uint64_t kStart[8] = {0x6a09e667f3bcc908, 0xbb67ae8584caa73b, 0x3c6ef372fe94f82b,
                                0xa54ff53a5f1d36f1, 0x510e527fade682d1, 0x9b05688c2b3e6c1f,
                                0x1f83d9abfb41bd6b, 0x5be0cd19137e2179};
// The order in which each round reads the block's words, one hex digit for each.
constexpr uint64_t kOrder[10] = {0x0123456789abcdef, 0xea489fd61c02b753, 0xb8c052fdae367194,
                                 0x7931dcbe265a40f8, 0x905724afe1bc683d, 0x2c6a0b834d75fe19,
                                 0xc51fed4a0763928b, 0xdb7ec13950f4862a, 0x6fe9b308c2d714a5,
                                 0xa2847615fb9e3cd0};

inline void HalfMix(uint64_t& a, uint64_t& b, uint64_t& c, uint64_t& d, uint64_t word, int first,
                    int second) {
  a += b + word, d ^= a, d = d >> first | d << (64 - first);
  c += d, b ^= c, b = b >> second | b << (64 - second);
}

void Compress(uint64_t* state, const uint64_t* words, uint64_t bytes_so_far, bool is_last) {
  uint64_t v[16];
  std::copy_n(state, 8, v);
  std::copy_n(kStart, 8, v + 8);
  v[12] ^= bytes_so_far;
  if (is_last) v[14] = ~v[14];
#pragma GCC unroll 12
  for (int round = 0; round < 12; ++round) {
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {  // Four columns, then four diagonals.
      const int shift = i / 4, pair = kOrder[round % 10] >> (56 - 8 * i) & 0xff;
      uint64_t &a = v[i % 4], &b = v[4 + (i + shift) % 4];
      uint64_t &c = v[8 + (i + 2 * shift) % 4], &d = v[12 + (i + 3 * shift) % 4];
      HalfMix(a, b, c, d, words[pair >> 4], 32, 24);
      HalfMix(a, b, c, d, words[pair & 15], 16, 63);
    }
  }
  for (int i = 0; i < 8; ++i) state[i] ^= v[i] ^ v[i + 8];
}

std::string_view Plain(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\n\r\v\f";
  text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
  text = text.substr(0, text.find_last_not_of(kBlanks) + 1);
  const size_t sign = text.substr(0, 1) == "-", point = text.find_last_not_of('0');
  const bool has_zero_fraction = point != text.npos && point > sign && text[point] == '.' &&
                                 point + 1 < text.size() &&
                                 text.find_first_not_of("0123456789", sign) == point;
  return has_zero_fraction ? text.substr(0, point) : text;
}

}  // namespace

uint64_t HashId(std::string_view text) {
  text = Plain(text);
  uint64_t state[8];
  std::copy_n(kStart, 8, state);
  state[0] ^= 0x01010008;  // No key, and a digest of 8 bytes.
  size_t done = 0;
  do {
    uint64_t words[16] = {};
    done += text.copy(reinterpret_cast<char*>(words), kBlockBytes, done);
    Compress(state, words, done, done == text.size());
  } while (done < text.size());
  return state[0];
}

}  // namespace labelguard
