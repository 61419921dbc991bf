// Where loops run: which instruction set, and on how many threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <thread>
#include <type_traits>
#include <vector>

namespace labelguard {

enum class Isa { kScalar, kBaseline, kAvx2, kAvx512 };

// The names that this processor can run, the fastest last.
std::vector<std::string> SupportedIsas();

// An empty name means LABELGUARD_ISA if that is set, else the fastest.
Isa ChooseIsa(std::string name);

struct Execution {
  Isa isa;
  int threads;
};

template <int N>
using Lanes = std::integral_constant<int, N>;

#if defined(__x86_64__)
template <class Body>
__attribute__((target("avx2,fma"), flatten)) void RunAvx2(Body& body) {
  body(Lanes<8>{});
}

template <class Body>
__attribute__((target("avx512f,avx512vl,avx512dq,avx512bw,fma"), flatten)) void RunAvx512(
    Body& body) {
  body(Lanes<16>{});
}
#endif

template <class Body>
__attribute__((flatten)) void RunBaseline(Body& body) {
  body(Lanes<4>{});
}

// Calls `body(Lanes<N>)`, inlined into a function that is compiled for `isa`.
template <class Body>
void RunOn(Isa isa, Body body) {
#if defined(__x86_64__)
  if (isa == Isa::kAvx2) return RunAvx2(body);
  if (isa == Isa::kAvx512) return RunAvx512(body);
#endif
  if (isa == Isa::kScalar) return body(Lanes<1>{});
  RunBaseline(body);
}

// The split depends on the size alone, so that results do not depend on the thread count.
inline int ShardCount(int64_t elements) { return std::clamp<int64_t>(elements >> 14, 1, 256); }

// With fewer, a thread would start too late to be of use.
constexpr int kShardsPerThread = 4;

// Calls `body(lanes, shard, begin, end)` over `shards` parts of [0, count). It must not throw.
// Threads live for one call, since a pool would not survive a fork. The caller waits for the shards
// and not for the threads, so one that starts late finds nothing to do, and delays nobody.
template <class Body>
void ForShards(Execution execution, int shards, int64_t count, Body body) {
  struct Progress {
    std::atomic<int> taken{0}, done{0};
  };
  const auto progress = std::make_shared<Progress>();
  const auto work = [progress, shards, count, execution, &body] {
    for (int shard; (shard = progress->taken++) < shards; ++progress->done) {
      RunOn(execution.isa, [&](auto lanes) {
        body(lanes, shard, count * shard / shards, count * (shard + 1) / shards);
      });
    }
  };
  try {
    const int threads = std::min(execution.threads, shards / kShardsPerThread);
    for (int i = 1; i < threads; ++i) std::thread(work).detach();
  } catch (const std::exception&) {
    // No more threads to be had: those that started, and this one, take every shard.
  }
  work();
  while (progress->done < shards) std::this_thread::yield();
}

}  // namespace labelguard
