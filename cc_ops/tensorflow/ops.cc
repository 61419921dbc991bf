// The TensorFlow ops: thin kernels over the core, registered when the library loads.
#include <initializer_list>

#include "cc_ops/core/auc.h"
#include "cc_ops/core/class_memory.h"
#include "cc_ops/core/max_norm.h"
#include "cc_ops/core/preset_noise.h"
#include "cc_ops/core/sum_kl.h"
#include "cc_ops/core/watch.h"
#include "cc_ops/tensorflow/call.h"

namespace labelguard::tf {
namespace {

// All guards have these inputs, and give the guarded batch, the new memory and a report.
enum GuardInput { kGradients, kLabels, kThreads, kExtra, kMemory, kKey, kShare };

Execution ReadExecution(Call& call) {
  return {ChooseIsa(""), *call.Required<int32_t>(kThreads, 1, "thread counts")};
}

// With no key given, each run draws its own. It lives on this stack, and in no tensor.
NoiseKey ReadKey(Call& call) {
  const auto* words = call.Optional<uint32_t>(kKey, 10, "key words");
  if (!words) return FreshKey();
  NoiseKey key;
  std::copy_n(words, 8, key.words.begin());
  std::copy_n(words + 8, 2, key.nonce.begin());
  return key;
}

template <class Guard>
void RunGuard(Call& call, const Matrix& gradients, int64_t memory_size, Guard guard) {
  std::vector<double> memory;
  if (const auto* old = call.Optional<double>(kMemory, memory_size, "memory values")) {
    memory.assign(old, old + memory_size);
  }
  const Report report = guard(ReadKey(call), memory.empty() ? nullptr : memory.data(),
                              ReadExecution(call), call.OutputLikeFirstInput(gradients));
  call.OutputVector(1, memory);
  call.OutputVector(2, {report.noise_power, report.sum_kl, report.fallback});
}

void SumKl(Call& call) {
  const Matrix gradients = call.InputMatrix(kGradients);
  const auto* labels = call.Required<float>(kLabels, gradients.rows, "labels");
  const auto* values = call.Required<double>(kExtra, 4, "settings");
  const SumKlSettings settings = {values[0], values[1], values[2], values[3] != 0};
  RunGuard(call, gradients, ClassMemorySize(gradients.width),
           [&](auto... rest) { return SumKlNoise(gradients, labels, settings, rest...); });
}

void Preset(Call& call) {
  const Matrix gradients = call.InputMatrix(kGradients);
  const auto* labels = call.Required<float>(kLabels, gradients.rows, "labels");
  const auto* predictions = call.Optional<float>(kExtra, gradients.rows, "predictions");
  const double share = *call.Required<double>(kShare, 1, "shares");
  const bool has_heading = call.Size(kMemory) != kPresetHeader;
  const int64_t memory_size = kPresetHeader + (has_heading ? gradients.width : 0);
  call.Required<double>(kMemory, memory_size, "memory values");
  RunGuard(call, gradients, memory_size, [&](const NoiseKey& key, double* memory, auto... rest) {
    return PresetNoise(gradients, labels, predictions, share, key, {memory, has_heading}, rest...);
  });
}

void MaxNorm(Call& call) {
  const Matrix gradients = call.InputMatrix(kGradients);
  const auto* labels = call.Optional<float>(kLabels, gradients.rows, "labels");
  const auto* predictions =
      labels ? call.Optional<float>(kExtra, gradients.rows, "predictions") : nullptr;
  RunGuard(call, gradients, kMaxNormMemorySize,
           [&](auto... rest) { return MaxNormNoise(gradients, labels, predictions, rest...); });
}

void NormPairs(Call& call) {
  const Matrix gradients = call.InputMatrix(kGradients);
  const auto* labels = call.Required<float>(kLabels, gradients.rows, "labels");
  CheckLabels(labels, gradients.rows);
  const PairCounts counts =
      CountPairs(SquaredNorms(gradients, ReadExecution(call)).data(), labels, gradients.rows);
  call.OutputVector(0, {counts.wins, counts.pairs});
}

void Counts(Call& call) {
  enum { kClean = kThreads + 1, kEmbeddings, kReport };
  const Matrix sent = call.InputMatrix(kGradients), clean = call.InputMatrix(kClean);
  const Matrix embeddings = call.InputMatrix(kEmbeddings);
  if (clean.rows != sent.rows || embeddings.rows != sent.rows) {
    throw std::invalid_argument("Expected the same rows in each matrix.");
  }
  const auto* labels = call.Required<float>(kLabels, sent.rows, "labels");
  const auto* report = call.Required<double>(kReport, 3, "figures");
  call.OutputVector(0, CountBatch(embeddings, clean, sent, labels, report, ReadExecution(call),
                                  call.NewVector<float>(1, kFloat, sent.rows)));
}

void CopyShape(ShapeContext* context, int input, int output, Status* status) {
  Shape* shape = NewShapeHandle();
  ShapeInferenceContextGetInput(context, input, shape, status);
  if (GetCode(status) == kOk) ShapeInferenceContextSetOutput(context, output, shape, status);
  DeleteShapeHandle(shape);
}

template <int kOutput, int kSize>
void VectorShape(ShapeContext* context, Status* status) {
  Shape* shape = ShapeInferenceContextVectorFromSize(context, kSize);
  ShapeInferenceContextSetOutput(context, kOutput, shape, status);
  DeleteShapeHandle(shape);
}

void GuardShapes(ShapeContext* context, Status* status) {
  CopyShape(context, kGradients, 0, status);
  CopyShape(context, kMemory, 1, status);
  VectorShape<2, 3>(context, status);
}

void CountShapes(ShapeContext* context, Status* status) {
  VectorShape<0, kCountFields>(context, status);
  CopyShape(context, kLabels, 1, status);
}

using Specs = std::initializer_list<const char*>;

// Stateful ops are never folded into constants or merged with each other.
void Register(const char* name, Specs attributes, Specs inputs, Specs outputs, bool stateful,
              ShapeFunction shapes, ComputeFunction kernel) {
  OpBuilder* op = NewOpDefinitionBuilder(name);
  for (const char* spec : attributes) OpDefinitionBuilderAddAttr(op, spec);
  for (const char* spec : inputs) OpDefinitionBuilderAddInput(op, spec);
  for (const char* spec : outputs) OpDefinitionBuilderAddOutput(op, spec);
  OpDefinitionBuilderSetIsStateful(op, stateful);
  OpDefinitionBuilderSetShapeInferenceFunction(op, shapes);
  Status* status = NewStatus();
  RegisterOpDefinition(op, status);
  RegisterKernelBuilder(name, NewKernelBuilder(name, "CPU", nullptr, kernel, nullptr), status);
  DeleteStatus(status);
}

const char* const missing = [] {
  if (const char* name = Resolve()) return name;
  const Specs floats = {"T: {half, bfloat16, float, double}"};
  const Specs guarded = {"guarded: T", "new_memory: double", "report: double"};
  Register("LabelguardSumKl", floats,
           {"gradients: T", "labels: float", "threads: int32", "settings: double", "memory: double",
            "key: uint32"},
           guarded, true, GuardShapes, Call::Kernel<SumKl>);
  Register("LabelguardPresetNoise", floats,
           {"gradients: T", "labels: float", "threads: int32", "predictions: float",
            "memory: double", "key: uint32", "share: double"},
           guarded, true, GuardShapes, Call::Kernel<Preset>);
  Register("LabelguardMaxNorm", floats,
           {"gradients: T", "labels: float", "threads: int32", "predictions: float",
            "memory: double", "key: uint32"},
           guarded, true, GuardShapes, Call::Kernel<MaxNorm>);
  Register(
      "LabelguardCounts",
      {"S: {half, bfloat16, float, double}", "C: {half, bfloat16, float, double}",
       "E: {half, bfloat16, float, double}"},
      {"sent: S", "labels: float", "threads: int32", "clean: C", "embeddings: E", "report: double"},
      {"counts: double", "marks: float"}, false, CountShapes, Call::Kernel<Counts>);
  Register("LabelguardNormPairs", floats, {"gradients: T", "labels: float", "threads: int32"},
           {"counts: double"}, false, VectorShape<0, 2>, Call::Kernel<NormPairs>);
  return static_cast<const char*>(nullptr);
}();

}  // namespace
}  // namespace labelguard::tf

// Why no op was registered, or null.
extern "C" __attribute__((visibility("default"))) const char* LabelguardMissingSymbol() {
  return labelguard::tf::missing;
}
