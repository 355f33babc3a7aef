// The kernels' interface. It knows nothing of MLX, and kernel.cpp is compiled against it once for
// each instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace lorafuse::kernel {

// Both in the order of their twins in src/mlx/ffi.rs.
enum class Coding : uint8_t { Dense, Affine, Mxfp4, Mxfp8, Nvfp4 };
enum class Float : uint8_t { F32, F16, BF16 };

// How a block is stored. A quantised block is the codes of all its rows, then their scales, then
// (affine only) their biases.
struct Format {
  Coding coding;
  Float real;  // of the values, or of affine scales and biases
  uint32_t bits;
  uint32_t group;
};

// Columns in one panel of the packed right factor.
inline constexpr size_t kPanel = 64;
// Rows whose update is computed together, while a panel is in the first-level cache.
inline constexpr size_t kStrip = 12;

// Rows of a weight W, to become W * (row_gain + col_gain) + left . right + extra.
// Absent operands are null; with neither gain, W counts once.
struct Block {
  size_t rows, cols, rank;
  Format from, to;
  const uint8_t* input;
  const float* left;      // [rows, rank]
  const float* right;     // [panels, rank, kPanel], padded with zeros
  const float* row_gain;  // [rows]
  const float* col_gain;  // [cols]
  const float* extra;     // [rows, cols]
  // [rows]. Each row of W + left . right is rescaled to its magnitude, and W moves `strength` of
  // the way there. Only for a dense block that keeps its type, and has no gain and no extra.
  const float* magnitudes;
  double strength;
  const int8_t* anchors;  // [groups], for affine rounding
  uint64_t seed;          // with a row's number, all that random rounding depends on
  uint64_t first_row;
  float* scratch;  // scratch_lines(cols) lines
};

struct alignas(64) Line {
  float values[kPanel];
};

// Rows of scratch beyond the strip, for taking one row apart.
inline constexpr size_t kSpareRows = 5;

// The odd line keeps the rows of a strip from falling into the same cache sets.
static constexpr size_t row_lines(size_t cols) { return ((cols + kPanel - 1) / kPanel) | 1; }

static constexpr size_t scratch_lines(size_t cols) {
  return (kStrip + kSpareRows) * row_lines(cols);
}

// With D the intended change and S the stored one.
struct Totals {
  double kept;    // <S, D>
  double update;  // <D, D>
  double error;   // <S - D, S - D>
  bool finite;
};

struct Kernels {
  // Writes the block in format `to`. If the formats are equal, `output` may be the input.
  Totals (*fuse)(const Block& block, uint8_t* output);
  // Sums the squares of the fused values, unrounded, along each row or down each column.
  void (*square_sums)(const Block& block, bool by_column, double* sums);
};

extern const Kernels baseline;  // NEON on aarch64, SSE2 on x86_64
extern const Kernels avx2;
extern const Kernels avx512;

}  // namespace lorafuse::kernel
