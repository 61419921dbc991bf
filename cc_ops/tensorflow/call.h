// One run of a kernel: checked access to its inputs and outputs.
#pragma once

#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <vector>

#include "cc_ops/core/matrix.h"
#include "cc_ops/tensorflow/c_api.h"

namespace labelguard::tf {

// The context keeps every input and output alive, so their data outlives the handles here.
class Call {
 public:
  // Turns `body` into a kernel whose exceptions become the op's error.
  template <void (*body)(Call&)>
  static void Kernel(void*, KernelContext* context) {
    Call call(context);
    try {
      return body(call);
    } catch (const std::invalid_argument& error) {
      SetStatus(call.status_.get(), kInvalidArgument, error.what());
    } catch (const std::exception& error) {
      SetStatus(call.status_.get(), kInternal, error.what());
    }
    OpKernelContext_Failure(context, call.status_.get());
  }

  Matrix InputMatrix(int index) {
    const Handle input = Input(index);
    if (NumDims(input.get()) != 2) throw std::invalid_argument("Expected a matrix.");
    const DataType type = TensorType(input.get());
    const DType dtype = type == kHalf       ? DType::kFloat16
                        : type == kBFloat16 ? DType::kBFloat16
                        : type == kDouble   ? DType::kFloat64
                                            : DType::kFloat32;
    return {TensorData(input.get()), dtype, Dim(input.get(), 0), Dim(input.get(), 1)};
  }

  template <class T>
  const T* Required(int index, int64_t size, const char* name) {
    const Handle input = Input(index);
    if (const int64_t given = TensorElementCount(input.get()); given != size) {
      throw std::invalid_argument("Expected " + std::to_string(size) + " " + name + " but got " +
                                  std::to_string(given) + ". Pass those of this batch.");
    }
    return static_cast<const T*>(TensorData(input.get()));
  }

  int64_t Size(int index) { return TensorElementCount(Input(index).get()); }

  // An empty tensor stands for none, and gives null.
  template <class T>
  const T* Optional(int index, int64_t size, const char* name) {
    return Size(index) ? Required<T>(index, size, name) : nullptr;
  }

  // Output 0, in input 0's own buffer if nothing else reads that.
  void* OutputLikeFirstInput(const Matrix& input) {
    const int candidate = 0;
    const int64_t dims[2] = {input.rows, input.width};
    int forwarded;
    return Data(ForwardInputOrAllocateOutput(context_, &candidate, 1, 0, dims, 2, &forwarded,
                                             status_.get()));
  }

  template <class T>
  T* NewVector(int index, DataType type, int64_t size) {
    return static_cast<T*>(
        Data(AllocateOutput(context_, index, type, &size, 1, size * sizeof(T), status_.get())));
  }

  void OutputVector(int index, const std::vector<double>& values) {
    std::copy(values.begin(), values.end(), NewVector<double>(index, kDouble, values.size()));
  }

 private:
  using Handle = std::unique_ptr<Tensor, void (*)(Tensor*)>;

  explicit Call(KernelContext* context) : context_(context), status_(NewStatus(), DeleteStatus) {}

  Handle Own(Tensor* tensor) {
    Handle handle(tensor, DeleteTensor);
    if (GetCode(status_.get()) != kOk) throw std::runtime_error(Message(status_.get()));
    if (!tensor) throw std::bad_alloc();
    return handle;
  }

  Handle Input(int index) {
    Tensor* tensor = nullptr;
    GetInput(context_, index, &tensor, status_.get());
    return Own(tensor);
  }

  void* Data(Tensor* output) { return TensorData(Own(output).get()); }

  KernelContext* context_;
  std::unique_ptr<Status, void (*)(Status*)> status_;
};

}  // namespace labelguard::tf
