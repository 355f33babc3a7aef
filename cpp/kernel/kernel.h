// The kernels' interface. It knows nothing of MLX, and kernel.cpp is compiled against it once for
// each instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace lorafuse::kernel {

// These two must list their values in the same order as the enums in src/mlx/ffi.rs.
enum class Coding : uint8_t { Dense, Affine, Mxfp4, Mxfp8, Nvfp4, Ggml };
enum class Float : uint8_t { F32, F16, BF16 };

// How a block is stored. A quantized block has several parts, such as the codes of all its rows and
// then their scales.
struct Format {
  Coding coding;
  Float real;  // of the values, or of affine scales and biases
  uint32_t bits;
  uint32_t group;       // in a ggml type, the values in one of its blocks
  uint8_t variant = 0;  // a ggml type's row in ggml/types.h
};

// Columns in one panel of the packed right factor.
inline constexpr size_t kPanel = 64;
// Dense rows whose update is computed together, while a panel is in the first-level cache.
inline constexpr size_t kStrip = 12;
// The most rows and columns of a quantized block that are worked on together.
inline constexpr size_t kTileRows = 16;
inline constexpr size_t kTileCols = 2048;
// The most values in a quantization group. Every group's size divides it, and is a multiple of 16.
inline constexpr size_t kLargestGroup = 256;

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
  const int16_t* anchors;  // [groups]: the position of each group's anchor, or -1
  uint64_t seed;           // with a row's number, all that random rounding depends on
  uint64_t first_row;
  float* scratch;  // scratch_lines(block) lines
};

struct alignas(64) Line {
  float values[kPanel];
};

static constexpr bool is_dense(const Block& block) {
  return block.from.coding == Coding::Dense && block.to.coding == Coding::Dense;
}

// The odd line keeps the rows of a strip from falling into the same cache sets.
static constexpr size_t row_lines(size_t cols) { return ((cols + kPanel - 1) / kPanel) | 1; }

// The columns of scratch memory that a tile needs, apart from those for the left factor.
inline constexpr size_t kTileScratch = 3 * kTileCols + 4 * kLargestGroup;

static constexpr size_t scratch_lines(const Block& block) {
  return is_dense(block) ? (kStrip + 2) * row_lines(block.cols)
                         : kTileRows * row_lines(kTileScratch + block.rank);
}

// With D the intended change and S the stored one.
struct Totals {
  double kept;    // <S, D>
  double update;  // <D, D>
  double error;   // <S - D, S - D>
  bool finite;
};

// This must list its values in the same order as the enum in src/mlx/ffi.rs.
enum class LevelSet : uint8_t { Integers, E4M3, E2M1, Table };

// Rows of a weight whose codes are unpacked, one to a byte. The values that share a scale and a
// zero point are called a cell, which may span rows. A value is `(level - zero) * scale`.
struct Cells {
  size_t rows, cols;
  // The value at [row, col] is in cell (row_starts[row] + places[col]) / width.
  const uint64_t* row_starts;
  const uint32_t* places;  // if null, a column's place is its number
  size_t width;
  const float* scales;
  const float* zeros;  // if null, every cell has `zero`
  float zero;
  LevelSet levels;
  float lowest, highest;  // of the integers, each of which is its own code
  const float* table;     // [16]: the level of each code
};

// Values of those rows, and what they are to become.
struct Change {
  const float *weights, *targets;
  bool is_on_grid;  // whether the weights were decoded from codes
  uint64_t seed;    // with the number of the first value, all that random rounding depends on
  uint64_t first;
};

// A matrix whose value at [row, col] is `values[row * down + col * across]`.
template <typename T>
struct Strided {
  const T* values;
  size_t down, across;
};

// `left` is [rows, inner], `right` is [inner, cols], and `out` is [rows, cols] in row-major order.
template <typename T>
struct Product {
  size_t rows, inner, cols;
  Strided<T> left, right;
  T* out;
};

struct Kernels {
  // Writes the block in format `to`. If the formats are equal, `output` may be the input.
  Totals (*fuse)(const Block& block, uint8_t* output);
  // Sums the squares of the fused values, unrounded, along each row or down each column.
  void (*square_sums)(const Block& block, bool by_column, double* sums);

  void (*decode_cells)(const Cells& cells, const uint8_t* codes, float* values);
  // Widens the range of each cell to take in its values. Each range must hold zero.
  void (*widen_ranges)(const Cells& cells, const float* values, float* lows, float* highs);
  // Replaces the codes with those of the targets.
  Totals (*round_cells)(const Cells& cells, const Change& change, uint8_t* codes);

  // Each adds left . right to `out`.
  void (*add_float_product)(const Product<float>& product);
  void (*add_double_product)(const Product<double>& product);
};

extern const Kernels baseline;  // NEON on aarch64, SSE2 on x86_64
extern const Kernels avx2;
extern const Kernels avx512;

}  // namespace lorafuse::kernel
