// The part of TensorFlow's stable C API that the ops use, resolved when the library loads.
// Nothing is compiled or linked against TensorFlow, so one build serves every version of it.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>

namespace labelguard::tf {

struct Status;
struct Tensor;
struct OpBuilder;
struct KernelBuilder;
struct KernelContext;
struct ShapeContext;
struct Shape;

enum DataType { kFloat = 1, kDouble = 2, kInt64 = 9, kBFloat16 = 14, kHalf = 19, kUint32 = 22 };
enum Code { kOk = 0, kInvalidArgument = 3, kInternal = 13 };

using ShapeFunction = void (*)(ShapeContext*, Status*);
using ComputeFunction = void (*)(void*, KernelContext*);

// clang-format off
#define LABELGUARD_C_API(F)                                                                        \
  F(Status*, NewStatus)                                                                            \
  F(void, DeleteStatus, Status*)                                                                   \
  F(void, SetStatus, Status*, Code, const char*)                                                   \
  F(Code, GetCode, const Status*)                                                                  \
  F(const char*, Message, const Status*)                                                           \
  F(OpBuilder*, NewOpDefinitionBuilder, const char*)                                               \
  F(void, OpDefinitionBuilderAddAttr, OpBuilder*, const char*)                                     \
  F(void, OpDefinitionBuilderAddInput, OpBuilder*, const char*)                                    \
  F(void, OpDefinitionBuilderAddOutput, OpBuilder*, const char*)                                   \
  F(void, OpDefinitionBuilderSetIsStateful, OpBuilder*, bool)                                      \
  F(void, OpDefinitionBuilderSetShapeInferenceFunction, OpBuilder*, ShapeFunction)                 \
  F(void, RegisterOpDefinition, OpBuilder*, Status*)                                               \
  F(Shape*, NewShapeHandle)                                                                        \
  F(void, DeleteShapeHandle, Shape*)                                                               \
  F(void, ShapeInferenceContextGetInput, ShapeContext*, int, Shape*, Status*)                      \
  F(void, ShapeInferenceContextSetOutput, ShapeContext*, int, Shape*, Status*)                     \
  F(Shape*, ShapeInferenceContextVectorFromSize, ShapeContext*, size_t)                            \
  F(KernelBuilder*, NewKernelBuilder, const char*, const char*, void*, ComputeFunction, void*)     \
  F(void, RegisterKernelBuilder, const char*, KernelBuilder*, Status*)                             \
  F(void, GetInput, KernelContext*, int, Tensor**, Status*)                                        \
  F(Tensor*, AllocateOutput, KernelContext*, int, DataType, const int64_t*, int, size_t, Status*)  \
  F(Tensor*, ForwardInputOrAllocateOutput, KernelContext*, const int*, int, int, const int64_t*,   \
    int, int*, Status*)                                                                            \
  F(void, OpKernelContext_Failure, KernelContext*, Status*)                                        \
  F(void, DeleteTensor, Tensor*)                                                                   \
  F(DataType, TensorType, const Tensor*)                                                           \
  F(int, NumDims, const Tensor*)                                                                   \
  F(int64_t, Dim, const Tensor*, int)                                                              \
  F(int64_t, TensorElementCount, const Tensor*)                                                    \
  F(void*, TensorData, const Tensor*)
// clang-format on

#define LABELGUARD_DECLARE(Result, name, ...) inline Result (*name)(__VA_ARGS__);
LABELGUARD_C_API(LABELGUARD_DECLARE)
#undef LABELGUARD_DECLARE

// Returns the name of what is missing, or null.
inline const char* Resolve() {
#ifdef __APPLE__
  constexpr const char* kFramework = "libtensorflow_framework.2.dylib";
#else
  constexpr const char* kFramework = "libtensorflow_framework.so.2";
#endif
  void* library = dlopen(kFramework, RTLD_NOW | RTLD_NOLOAD);
  if (!library) return kFramework;
#define LABELGUARD_RESOLVE(Result, name, ...)                           \
  name = reinterpret_cast<decltype(name)>(dlsym(library, "TF_" #name)); \
  if (!name) return "TF_" #name;
  LABELGUARD_C_API(LABELGUARD_RESOLVE)
#undef LABELGUARD_RESOLVE
  return nullptr;
}

}  // namespace labelguard::tf
