// Feeds the core seeded, hostile batches, for the sanitizers to watch: `fuzz ROUNDS [overrun]`.
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <random>
#include <stdexcept>

#include "cc_ops/core/auc.h"
#include "cc_ops/core/class_memory.h"
#include "cc_ops/core/keyed_draws.h"
#include "cc_ops/core/max_norm.h"
#include "cc_ops/core/preset_noise.h"
#include "cc_ops/core/sum_kl.h"
#include "cc_ops/core/watch.h"

namespace {
using namespace labelguard;

struct Random {
  template <class T>
  T OneOf(std::initializer_list<T> choices) {
    return choices.begin()[engine() % choices.size()];
  }
  double Uniform() { return (engine() >> 11) * 0x1p-53; }

  std::mt19937_64 engine;
};

void Require(bool condition, const char* message, int round) {
  if (condition) return;
  std::printf("round %d: %s\n", round, message);
  std::exit(1);
}

template <class T>
void Round(Random& random, DType dtype, int round, bool overrun) {
  const bool large = round % 16 == 0;  // Enough for several threads.
  const int64_t rows = large ? 4099 : random.OneOf({0, 1, 2, 3, 31, 64, 257});
  const int64_t width = large ? 101 : random.OneOf({0, 1, 2, 7, 16, 33, 255, 1025});
  const auto isa = static_cast<Isa>(random.engine() % SupportedIsas().size());
  const double rate = random.OneOf({0.0, 0.01, 0.3, 1.0});
  std::vector<double> class_memory(ClassMemorySize(width)), norm_memory(kMaxNormMemorySize);
  const bool has_heading = random.Uniform() < 0.8;
  std::vector<double> preset_memory(kPresetHeader + has_heading * width);

  for (int step = 0; step < 3; ++step) {
    const double scale = random.OneOf({0.0, 1e-300, 1e-42, 1e-6, 1.0, 1.0, 6e4, 1e37, 1e300});
    std::vector<T> in(rows * width - (overrun && rows * width));
    std::vector<float> labels(rows), predictions(rows);
    for (T& x : in) Store(scale * (random.Uniform() - 0.3), x);
    for (float& y : labels) y = random.Uniform() < rate;
    for (float& p : predictions) p = random.OneOf({0.0, 1.0, random.Uniform()});
    if (!in.empty() && random.Uniform() < 0.3) Store(scale * 1e4, in[random.engine() % in.size()]);
    const bool spoilt = !in.empty() && random.Uniform() < 0.1;
    if (spoilt) Store(random.OneOf({NAN, INFINITY}), in[random.engine() % in.size()]);
    const bool bad_label = rows && random.Uniform() < 0.05;
    if (bad_label) labels[random.engine() % rows] = random.OneOf({NAN, -1.f, 0.5f});

    const NoiseKey key = {{static_cast<uint32_t>(random.engine())}, {}, random.engine() % 2 == 0};
    const SumKlSettings settings = {random.OneOf({0.0, 1e-9, 0.16, 1e9}), 3,
                                    random.OneOf({0., 64.}), random.Uniform() < 0.5};
    const float* known = random.Uniform() < 0.5 ? predictions.data() : nullptr;
    for (std::vector<double>* memory : {&class_memory, &norm_memory, &preset_memory}) {
      auto guard = [&](const std::vector<T>& from, std::vector<T>& to, double* past, int threads) {
        const Matrix matrix = {from.data(), dtype, rows, width};
        const Execution execution = {isa, threads};
        if (memory == &preset_memory) {
          return PresetNoise(matrix, labels.data(), known, settings.sum_kl + 1e-12, key,
                             {past, has_heading}, execution, to.data());
        }
        return memory == &class_memory
                   ? SumKlNoise(matrix, labels.data(), settings, key, past, execution, to.data())
                   : MaxNormNoise(matrix, labels.data(), known, key, past, execution, to.data());
      };
      std::vector<T> out(in.size()), in_place = in;
      std::vector<double> copy = *memory;
      try {
        guard(in, out, memory->data(), 1);
      } catch (const std::invalid_argument&) {
        Require(bad_label, "a valid batch was refused", round);
        continue;
      }
      Require(!bad_label, "a bad label was accepted", round);
      guard(in_place, in_place, copy.data(), 3);
      for (size_t i = 0; i < in.size(); ++i) {
        const Wide<T> x = out[i], y = in_place[i];
        Require(x == y || (x != x && y != y), "threads or writing in place changed a value", round);
        Require(!spoilt || x != x, "a spoilt batch was sent", round);
      }
      for (double x : *memory) Require(std::isfinite(x), "the memory is spoilt", round);
    }

    const auto norms = SquaredNorms({in.data(), dtype, rows, width}, {isa, 3});
    if (!bad_label) {
      const Matrix matrix = {in.data(), dtype, rows, width};
      const double report[3] = {NAN, 1, 0};
      std::vector<float> marks(rows);
      for (double x :
           CountBatch(matrix, matrix, matrix, labels.data(), report, {isa, 3}, marks.data())) {
        Require(std::isfinite(x), "a count is spoilt", round);
      }
    }
    const PairCounts counts = CountPairs(norms.data(), labels.data(), rows);
    Require(counts.wins >= 0 && counts.wins <= counts.pairs, "an AUC is out of range", round);
    std::vector<int64_t> ids(rows), draws(2 * rows);
    for (int64_t& id : ids) id = random.engine();
    KeyedDraws(key.words, ids.data(), ids.data(), rows, isa, draws.data());
    for (int64_t draw : draws) Require(draw >= 0, "a draw is negative", round);
  }
}

}  // namespace

int main(int count, char** arguments) {
  const int rounds = std::atoi(arguments[1]);
  auto run = [&](int first) {
    for (int round = first; round < rounds; round += 2) {
      Random random{std::mt19937_64(round)};
      Round<Float16>(random, DType::kFloat16, round, count > 2);
      Round<BFloat16>(random, DType::kBFloat16, round, count > 2);
      Round<float>(random, DType::kFloat32, round, count > 2);
      Round<double>(random, DType::kFloat64, round, count > 2);
    }
  };
  std::thread other(run, 1);  // TensorFlow runs kernels side by side.
  run(0);
  other.join();
  std::printf("%d rounds\n", rounds);
}
