// The core for NumPy, with no TensorFlow in the process.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>

#include "cc_ops/core/auc.h"
#include "cc_ops/core/class_memory.h"
#include "cc_ops/core/max_norm.h"
#include "cc_ops/core/solver.h"
#include "cc_ops/core/sum_kl.h"

namespace labelguard {
namespace {

namespace py = pybind11;
using namespace py::literals;

template <class T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;
using Key = std::optional<std::array<uint32_t, 10>>;

Matrix AsMatrix(const py::array& array) {
  if (array.ndim() != 2 || !(array.flags() & py::array::c_style)) {
    throw std::invalid_argument("gradients must be a matrix in C order. Reshape or copy it.");
  }
  const std::string name = py::str(array.dtype());
  const std::string names[] = {"float16", "bfloat16", "float32", "float64"};  // As in DType.
  const auto index = std::find(names, names + 4, name) - names;
  if (index == 4) throw std::invalid_argument("gradients are " + name + ". Cast them to a float.");
  return {array.data(), static_cast<DType>(index), array.shape(0), array.shape(1)};
}

const float* PerRow(const std::optional<Array<float>>& values, int64_t rows) {
  if (values && values->size() != rows) throw std::invalid_argument("Pass one value per row.");
  return values ? values->data() : nullptr;
}

NoiseKey AsKey(const Key& words, bool allows_aes = false) {
  if (!words) return FreshKey();
  NoiseKey key{{}, {(*words)[8], (*words)[9]}, allows_aes};
  std::copy_n(words->begin(), 8, key.words.begin());
  return key;
}

// Returns the guarded batch, the new memory and the report.
template <class Guard>
py::tuple RunGuard(const py::array& gradients, std::optional<std::vector<double>> memory,
                   size_t memory_size, Guard guard) {
  if (memory && memory->empty()) memory->resize(memory_size);
  if (memory && memory->size() != memory_size) {
    throw std::invalid_argument("memory is of another width. Pass [] for a cold start.");
  }
  py::array out(gradients.dtype(), {gradients.shape(0), gradients.shape(1)});
  void* data = out.mutable_data();
  Report report;
  {
    py::gil_scoped_release unlocked;
    report = guard(memory ? memory->data() : nullptr, data);
  }
  return py::make_tuple(out, memory,
                        py::make_tuple(report.noise_power, report.sum_kl, report.fallback));
}

}  // namespace

PYBIND11_MODULE(_core, m) {
  m.def("supported_isas", SupportedIsas);
  m.def("supports_aes", AesCounter::IsSupported);

  m.def(
      "solve",
      [](double u, double v, double dim, double gap_sq, double rate, double sum_kl, double power) {
        const Problem problem = {{u, v}, dim, gap_sq, rate};
        const Solution s =
            sum_kl > 0 ? SolveForSumKl(problem, sum_kl) : SolveForPower(problem, power);
        return std::tuple(s.power, s.sum_kl, s.along[0], s.across[0], s.along[1], s.across[1]);
      },
      "u"_a, "v"_a, "dim"_a, "gap_sq"_a, "rate"_a, "sum_kl"_a, "power"_a);

  m.def(
      "chacha_block",
      [](const KeyWords& key, const std::array<uint32_t, 4>& input, int rounds) {
        Block out;
        ChaChaBlock(ChaChaStart(key, input).data(), rounds, out.data());
        return out;
      },
      "key"_a, "input"_a, "rounds"_a);

  m.def(
      "normals",
      [](uint32_t count, const Key& key, const std::string& isa, bool aes) {
        return Array<float>(
            count, Normals(AsKey(key, aes), Stream::kElements, count, ChooseIsa(isa)).data());
      },
      "count"_a, py::kw_only(), "key"_a = py::none(), "isa"_a = "", "aes"_a = false);

  m.def(
      "class_statistics",
      [](const py::array& gradients, const Array<float>& labels, const std::string& isa) {
        const Matrix g = AsMatrix(gradients);
        CheckLabels(PerRow(labels, g.rows), g.rows);
        py::list classes;
        for (const ClassMoments& k : ClassStatistics(g, labels.data(), {ChooseIsa(isa), 1})) {
          classes.append(py::make_tuple(k.count, k.mean, k.variance));
        }
        return classes;
      },
      "gradients"_a, "labels"_a, py::kw_only(), "isa"_a = "");

  m.def(
      "count_pairs",
      [](const Array<double>& scores, const Array<float>& labels) {
        CheckLabels(PerRow(labels, scores.size()), scores.size());
        const PairCounts counts = CountPairs(scores.data(), labels.data(), scores.size());
        return std::pair(counts.wins, counts.pairs);
      },
      "scores"_a, "labels"_a);

  m.def(
      "sum_kl_noise",
      [](const py::array& gradients, const Array<float>& labels, double sum_kl, double power_scale,
         double noise_floor, const Key& key, std::optional<std::vector<double>> memory,
         const std::string& isa, int threads) {
        const Matrix g = AsMatrix(gradients);
        const float* y = PerRow(labels, g.rows);
        return RunGuard(gradients, memory, ClassMemorySize(g.width), [&](double* past, void* out) {
          return SumKlNoise(g, y, {sum_kl, power_scale, noise_floor}, AsKey(key), past,
                            {ChooseIsa(isa), threads}, out);
        });
      },
      "gradients"_a, "labels"_a, py::kw_only(), "sum_kl"_a, "power_scale"_a = 0, "noise_floor"_a,
      "key"_a = py::none(), "memory"_a = py::none(), "isa"_a = "", "threads"_a = 1);

  m.def(
      "max_norm_noise",
      [](const py::array& gradients, const std::optional<Array<float>>& labels,
         const std::optional<Array<float>>& predictions, const Key& key,
         std::optional<std::vector<double>> memory, const std::string& isa, int threads) {
        const Matrix g = AsMatrix(gradients);
        const float* y = PerRow(labels, g.rows);
        const float* p = y ? PerRow(predictions, g.rows) : nullptr;
        return RunGuard(gradients, memory, kMaxNormMemorySize, [&](double* past, void* out) {
          return MaxNormNoise(g, y, p, AsKey(key), past, {ChooseIsa(isa), threads}, out);
        });
      },
      "gradients"_a, "labels"_a = py::none(), "predictions"_a = py::none(), py::kw_only(),
      "key"_a = py::none(), "memory"_a = py::none(), "isa"_a = "", "threads"_a = 1);
}

}  // namespace labelguard
