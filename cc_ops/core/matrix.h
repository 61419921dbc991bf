// A view of one batch: a row per example, in any of the four float types.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

namespace labelguard {

template <class To, class From>
inline To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof(To));
  return to;
}

// The 16-bit conversions round to nearest even. They select with masks, so that loops vectorise.
inline uint32_t Select(bool condition, uint32_t yes, uint32_t no) {
  return no ^ ((yes ^ no) & (0u - condition));
}

struct Float16 {
  uint16_t bits;

  static uint16_t Round(float value) {
    const uint32_t raw = BitCast<uint32_t>(value), size = raw & 0x7fffffff;
    const uint32_t normal = (size - (112u << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
    const uint32_t tiny = BitCast<uint32_t>(BitCast<float>(size) + 0.5f) - 0x3f000000;
    const uint32_t huge = Select(size > 0x7f800000, 0x7e00, 0x7c00);
    return Select(size >= (143u << 23), huge, Select(size < (113u << 23), tiny, normal)) |
           ((raw >> 16) & 0x8000);
  }

  operator float() const {
    const uint32_t size = bits & 0x7fff;
    const uint32_t normal = (size << 13) + Select(size >= 0x7c00, 224u << 23, 112u << 23);
    const uint32_t tiny = BitCast<uint32_t>(static_cast<int32_t>(size) * 0x1p-24f);
    return BitCast<float>(Select(size < 0x400, tiny, normal) | ((bits & 0x8000u) << 16));
  }
};

struct BFloat16 {
  uint16_t bits;

  static uint16_t Round(float value) {
    const uint32_t raw = BitCast<uint32_t>(value);
    return Select((raw & 0x7fffffff) > 0x7f800000, 0x7fc0,
                  (raw + 0x7fff + ((raw >> 16) & 1)) >> 16);
  }

  operator float() const { return BitCast<float>(uint32_t{bits} << 16); }
};

// The type in which elements of type T are worked on.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Assigning a whole struct would keep the loop from vectorising.
template <class T>
inline void Store(Wide<T> value, T& out) {
  if constexpr (std::is_class_v<T>) {
    out.bits = T::Round(value);
  } else {
    out = value;
  }
}

enum class DType { kFloat16, kBFloat16, kFloat32, kFloat64 };

struct Matrix {
  const void* data;
  DType dtype;
  int64_t rows, width;

  int64_t size() const { return rows * width; }

  // Calls `body` with a typed pointer to the elements.
  template <class Body>
  void Visit(Body body) const {
    switch (dtype) {
      case DType::kFloat16:
        return body(static_cast<const Float16*>(data));
      case DType::kBFloat16:
        return body(static_cast<const BFloat16*>(data));
      case DType::kFloat32:
        return body(static_cast<const float*>(data));
      case DType::kFloat64:
        return body(static_cast<const double*>(data));
    }
  }
};

template <class Pointer>
using Element = std::remove_const_t<std::remove_pointer_t<Pointer>>;

}  // namespace labelguard
