#include "cc_ops/core/keyed_draws.h"

#include "cc_ops/core/gaussian.h"

namespace labelguard {

void KeyedDraws(const KeyWords& key, const int64_t* ids, const int64_t* tags, int64_t count,
                Isa isa, int64_t* out) {
  const Block fixed = ChaChaStart(key, {});
  RunOn(isa, [&](auto lanes) {
    constexpr int kLanes = decltype(lanes)::value;
    typename Vectors<kLanes>::Word start[16] = {}, words[16] = {};
    for (int i = 0; i < 12; ++i) start[i] += fixed[i];
    for (int64_t first = 0; first < count; first += kLanes) {
      const int used = std::min<int64_t>(kLanes, count - first);
      for (int j = 0; j < used; ++j) {
        const uint64_t id = ids[first + j], tag = tags[first + j];
        start[12][j] = id, start[13][j] = id >> 32, start[14][j] = tag, start[15][j] = tag >> 32;
      }
      ChaChaBlock(start, 20, words);
      uint32_t head[4][kLanes];
      std::memcpy(head, words, sizeof head);
      for (int j = 0; j < used; ++j) {
        for (int k = 0; k < 2; ++k) {
          const int64_t high = head[2 * k + 1][j] & 0x7fffffff;
          out[2 * (first + j) + k] = high << 32 | head[2 * k][j];
        }
      }
    }
  });
}

}  // namespace labelguard
