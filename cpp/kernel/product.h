// The low-rank product. Each sum runs over the rank in order, so a value does not depend on the
// instruction set, or on which of these functions computes it.
#pragma once

#include "simd.h"

namespace lorafuse::kernel {
namespace {

// Six rows of four vectors fill 24 of 32 registers; x86 before AVX-512 has room for half of that.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr size_t kSumVectors = 4;
#else
constexpr size_t kSumVectors = 2;
#endif
constexpr size_t kSumRows = 6;
constexpr size_t kSumCols = kSumVectors * kLanes;

template <size_t Rows>
inline void multiply(const float* left, const float* right, size_t rank, float* out,
                     size_t stride) {
  Vec sums[Rows][kSumVectors] = {};
#pragma GCC unroll 2
  for (size_t k = 0; k < rank; ++k) {
    Vec columns[kSumVectors];
#pragma GCC unroll 4
    for (size_t v = 0; v < kSumVectors; ++v) {
      columns[v] = load<Vec>(right + k * kPanel + v * kLanes);
    }
#pragma GCC unroll 6
    for (size_t row = 0; row < Rows; ++row) {
      const Vec factor = splat(left[row * rank + k]);
#pragma GCC unroll 4
      for (size_t v = 0; v < kSumVectors; ++v) {
        sums[row][v] = fma(factor, columns[v], sums[row][v]);
      }
    }
  }
#pragma GCC unroll 6
  for (size_t row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
    for (size_t v = 0; v < kSumVectors; ++v) {
      store(out + row * stride + v * kLanes, sums[row][v]);
    }
  }
}

// The top of one column of the right factor. Its values are `kPanel` apart.
inline const float* right_column(const Block& block, size_t col) {
  return block.rank ? block.right + col / kPanel * block.rank * kPanel + col % kPanel : nullptr;
}

// Consecutive rows or columns.
struct Range {
  size_t first, count;
};

// Up to `most` of them, from `first` on and short of `end`.
inline Range up_to(size_t most, size_t first, size_t end) {
  return {first, end - first < most ? end - first : most};
}

// Writes a rectangle of left . right to `out`, padded with zeros to whole vectors. Its first column
// starts a panel.
inline void multiply_strip(const Block& block, Range rows, Range cols, float* out, size_t stride) {
  const size_t rank = block.rank;
  const float* left = block.left + rows.first * rank;
  for (size_t col = 0; col < cols.count; col += kSumCols) {
    const float* right = right_column(block, cols.first + col);
    size_t row = 0;
    for (; row + kSumRows <= rows.count; row += kSumRows) {
      multiply<kSumRows>(left + row * rank, right, rank, out + row * stride + col, stride);
    }
    for (; row + 2 <= rows.count; row += 2) {
      multiply<2>(left + row * rank, right, rank, out + row * stride + col, stride);
    }
    if (row < rows.count) {
      multiply<1>(left + row * rank, right, rank, out + row * stride + col, stride);
    }
  }
}

// Writes `count` columns of left . right from column `first` on, for the rows that are in the lanes
// of `left`. Both numbers are multiples of 16.
inline void multiply_lanes(const Block& block, const Words* left, size_t first, size_t count,
                           Vec* out) {
  constexpr size_t Cols = 4 * kSumVectors;
  const size_t rank = block.rank;
  for (size_t col = first; col < first + count; col += Cols, out += Cols) {
    const float* right = right_column(block, col);
    Vec sums[Cols] = {};
#pragma GCC unroll 2
    for (size_t k = 0; k < rank; ++k, right += kPanel) {
#pragma GCC unroll 16
      for (size_t i = 0; i < Cols; ++i) {
        sums[i] = fma(Vec(left[k]), splat_from(right, i), sums[i]);
      }
    }
#pragma GCC unroll 16
    for (size_t i = 0; i < Cols; ++i) {
      out[i] = sums[i];
    }
  }
}

}  // namespace
}  // namespace lorafuse::kernel
