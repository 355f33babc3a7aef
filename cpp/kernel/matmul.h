// The product of two matrices of any strides. Each sum runs over the inner axis in order, so a
// value does not depend on the instruction set.
#pragma once

#include "product.h"

namespace lorafuse::kernel {
namespace {

typedef double Doubles __attribute__((vector_size(kLanes * 4)));

inline Vec vector_of(float value) { return splat(value); }
inline Doubles vector_of(double value) { return value - Doubles{}; }

inline Doubles fma(Doubles a, Doubles b, Doubles c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_pd(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_pd(a, b, c);
#else
  return Doubles{__builtin_fma(a[0], b[0], c[0]), __builtin_fma(a[1], b[1], c[1])};
#endif
}

template <typename T>
struct Multiplier {
  using Vector = decltype(vector_of(T{}));
  static constexpr size_t kWidth = sizeof(Vector) / sizeof(T);
  // The rows of one panel of the right factor, which stays in the first-level cache.
  static constexpr size_t kDepth = 16384 / (kSumVectors * sizeof(Vector));
  // The rows of the left factor that meet one panel, and stay in the second-level cache.
  static constexpr size_t kHeight = 32 * kSumRows;

  const Product<T>& product;
  Vector panel[kDepth][kSumVectors];

  void run() {
    for (size_t k = 0; k < product.inner; k += kDepth) {
      for (size_t row = 0; row < product.rows; row += kHeight) {
        for (size_t col = 0; col < product.cols; col += kSumVectors * kWidth) {
          add_panel<kSumVectors>(up_to(kHeight, row, product.rows), up_to(kDepth, k, product.inner),
                                 up_to(kSumVectors * kWidth, col, product.cols));
        }
      }
    }
  }

  template <size_t Vectors>
  void add_panel(Range rows, Range inner, Range cols) {
    if constexpr (Vectors > 1) {
      if (cols.count <= (Vectors - 1) * kWidth) {
        return add_panel<Vectors - 1>(rows, inner, cols);
      }
    }
    pack<Vectors>(inner, cols);
    const size_t end = rows.first + rows.count;
    size_t row = rows.first;
    for (; row + kSumRows <= end; row += kSumRows) {
      add_tile<kSumRows, Vectors>(row, inner, cols);
    }
    if (row + 4 <= end) {
      add_tile<4, Vectors>(row, inner, cols);
      row += 4;
    }
    for (; row < end; ++row) {
      add_tile<1, Vectors>(row, inner, cols);
    }
  }

  template <size_t Vectors>
  void pack(Range inner, Range cols) {
    const Strided<T> right = product.right;
    for (size_t k = 0; k < inner.count; ++k) {
      const T* from = right.values + (inner.first + k) * right.down + cols.first * right.across;
      if (right.across == 1 && cols.count == Vectors * kWidth) {
        for (size_t v = 0; v < Vectors; ++v) {
          panel[k][v] = load<Vector, sizeof(T)>(from + v * kWidth);
        }
        continue;
      }
      panel[k][Vectors - 1] = Vector{};
      for (size_t col = 0; col < cols.count; ++col) {
        __builtin_memcpy(reinterpret_cast<T*>(panel[k]) + col, from + col * right.across,
                         sizeof(T));
      }
    }
  }

  template <size_t Rows, size_t Vectors>
  void add_tile(size_t row, Range inner, Range cols) {
    T* out = product.out + row * product.cols + cols.first;
    if (cols.count == Vectors * kWidth) {
      return add_whole_tile<Rows, Vectors>(row, inner, out, product.cols);
    }
    T padded[Rows][Vectors * kWidth] = {};
    for (size_t i = 0; i < Rows; ++i) {
      __builtin_memcpy(padded[i], out + i * product.cols, cols.count * sizeof(T));
    }
    add_whole_tile<Rows, Vectors>(row, inner, reinterpret_cast<T*>(padded), Vectors * kWidth);
    for (size_t i = 0; i < Rows; ++i) {
      __builtin_memcpy(out + i * product.cols, padded[i], cols.count * sizeof(T));
    }
  }

  template <size_t Rows, size_t Vectors>
  [[gnu::noinline]] void add_whole_tile(size_t row, Range inner, T* out, size_t stride) const {
    const size_t down = product.left.down, across = product.left.across;
    const T* left = product.left.values + row * down + inner.first * across;
    Vector sums[Rows][Vectors];
#pragma GCC unroll 24
    for (size_t i = 0; i < Rows * Vectors; ++i) {
      sums[i / Vectors][i % Vectors] =
          load<Vector, sizeof(T)>(out + i / Vectors * stride + i % Vectors * kWidth);
    }
#pragma GCC unroll 2
    for (size_t k = 0; k < inner.count; ++k) {
#pragma GCC unroll 6
      for (size_t i = 0; i < Rows; ++i) {
        const Vector factor = vector_of(left[i * down + k * across]);
#pragma GCC unroll 4
        for (size_t v = 0; v < Vectors; ++v) {
          sums[i][v] = fma(factor, panel[k][v], sums[i][v]);
        }
      }
    }
#pragma GCC unroll 24
    for (size_t i = 0; i < Rows * Vectors; ++i) {
      store<sizeof(T)>(out + i / Vectors * stride + i % Vectors * kWidth,
                       sums[i / Vectors][i % Vectors]);
    }
  }

  explicit Multiplier(const Product<T>& product) : product(product) {}
};

template <typename T>
void add_product(const Product<T>& product) {
  Multiplier<T>(product).run();
}

}  // namespace
}  // namespace lorafuse::kernel
