// The low-rank product of a strip of rows, in register tiles.
#pragma once

#include "simd.h"

namespace lorafuse::kernel {
namespace {

// Six rows of four vectors fill 24 of 32 registers; x86 before AVX-512 has room for half of that.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr size_t kTileVectors = 4;
#else
constexpr size_t kTileVectors = 2;
#endif
constexpr size_t kTileRows = 6;
constexpr size_t kTileCols = kTileVectors * kLanes;

// Each sum runs over the rank in order, so a value does not depend on the tile that it falls in.
template <size_t Rows>
inline void tile(const float* left, const float* right, size_t rank, float* out, size_t stride) {
  Vec sums[Rows][kTileVectors] = {};
  for (size_t k = 0; k < rank; ++k) {
    Vec columns[kTileVectors];
#pragma GCC unroll 4
    for (size_t v = 0; v < kTileVectors; ++v) {
      columns[v] = load<Vec>(right + k * kPanel + v * kLanes);
    }
#pragma GCC unroll 6
    for (size_t row = 0; row < Rows; ++row) {
      const Vec factor = splat(left[row * rank + k]);
#pragma GCC unroll 4
      for (size_t v = 0; v < kTileVectors; ++v) {
        sums[row][v] = fma(factor, columns[v], sums[row][v]);
      }
    }
  }
#pragma GCC unroll 6
  for (size_t row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
    for (size_t v = 0; v < kTileVectors; ++v) {
      store(out + row * stride + v * kLanes, sums[row][v]);
    }
  }
}

// Writes rows `first..first + rows` of left . right to `out`, padded with zeros to whole tiles.
inline void multiply_strip(const Block& block, size_t first, size_t rows, float* out,
                           size_t stride) {
  const size_t rank = block.rank;
  const float* left = block.left + first * rank;
  for (size_t col = 0; col < block.cols; col += kTileCols) {
    const float* right = rank ? block.right + col / kPanel * rank * kPanel + col % kPanel : nullptr;
    size_t row = 0;
    for (; row + kTileRows <= rows; row += kTileRows) {
      tile<kTileRows>(left + row * rank, right, rank, out + row * stride + col, stride);
    }
    for (; row + 2 <= rows; row += 2) {
      tile<2>(left + row * rank, right, rank, out + row * stride + col, stride);
    }
    if (row < rows) {
      tile<1>(left + row * rank, right, rank, out + row * stride + col, stride);
    }
  }
}

}  // namespace
}  // namespace lorafuse::kernel
