#include "cc_ops/core/gaussian.h"

#include <sys/random.h>
#include <unistd.h>

#include <stdexcept>

namespace labelguard {

NoiseKey FreshKey() {
  NoiseKey key{};
  if (getentropy(key.words.data(), sizeof key.words) != 0) {
    throw std::runtime_error(
        "The operating system gave no random key, so no gradient is sent. Allow the getrandom "
        "system call.");
  }
  key.allows_aes = true;
  return key;
}

std::vector<float> Normals(const NoiseKey& key, Stream stream, int64_t count, Isa isa) {
  const int64_t groups = (count + kGroup - 1) / kGroup;
  std::vector<float> normals(groups * kGroup);
  const NormalSource source(key, stream, isa);
  RunOn(isa, [&](auto lanes) {
    for (int64_t group = 0; group < groups; ++group) {
      source.Draw(lanes, group, &normals[group * kGroup]);
    }
  });
  normals.resize(count);
  return normals;
}

}  // namespace labelguard
