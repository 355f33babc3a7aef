// Fuses a block whose source or result is quantized, a tile at a time.
#pragma once

#include "ggml/rounding.h"
#include "nearest.h"
#include "rounding.h"
#include "tile.h"

namespace lorafuse::kernel {
namespace {

// The rows are the inner loop, so that the tiles' columns of the right factor stay in the cache.
template <typename Body>
inline void for_each_tile(const Block& block, size_t width, Body body) {
  for (size_t col = 0; col < block.cols; col += width) {
    for (size_t row = 0; row < block.rows; row += kLanes) {
      body(Tile(block, row, col, width));
    }
  }
}

// Updates, rounds and packs one group. ggml's types have an overload of their own.
template <typename Codec>
inline void fuse_group(Codec, const Tile& tile, size_t index, int anchor, const Draws& draws,
                       Measure& measure) {
  Workspace& work = tile.work;
  Group group{tile.to.group, tile.unpack(index), work.levels, work.update, work.values, anchor,
              draws};
  tile.add_terms(index);
  if (tile.has_gain()) {
    tile.apply_terms(index, group.grid);
  }
  const Grid grid = round_group<Codec>(tile.from, tile.to, group, work.spare, measure);
  Codec::pack(tile.to, tile.output, index, grid, work.spare);
}

template <typename Codec>
[[gnu::noinline]] Measure round_tile(const Tile& tile) {
  const Block& block = tile.block;
  Words rows;
  for (size_t lane = 0; lane < kLanes; ++lane) {
    rows[lane] = static_cast<uint32_t>(block.first_row + tile.first_row + lane);
  }
  // With the old bytes in the keys, fusing one adapter a second time does not repeat its draws.
  const Words first_key = mix(mix(rows ^ static_cast<uint32_t>(block.seed)) + tile.fingerprint());
  const Words second_key = mix(mix(rows ^ static_cast<uint32_t>(block.seed >> 32)) + first_key);

  Measure measure;
  const size_t first_group = tile.first_col / tile.from.group;
  for (size_t index = 0; index < tile.groups; ++index) {
    const uint32_t number = static_cast<uint32_t>(first_group + index);
    const Draws draws{mix(first_key + number), mix(second_key + number),
                      mix((first_key ^ second_key) - number)};
    const int anchor = block.anchors ? block.anchors[number] : -1;
    fuse_group(Codec{}, tile, index, anchor, draws, measure);
  }
  return measure;
}

[[gnu::noinline, gnu::flatten]] Measure dequantize_tile(const Tile& tile) {
  Workspace& work = tile.work;
  const bool is_cast = !tile.has_terms();
  Measure measure;
  for (size_t index = 0; index < tile.groups; ++index) {
    const Grid grid = tile.unpack(index);
    tile.add_terms(index);
    tile.apply_terms(index, grid);
    DenseCodec::pack(tile.to, tile.output, index, work.values, [&](size_t i, Vec stored) {
      if (is_cast) {
        measure.watch_cast(work.spare[i], stored);
      } else {
        measure.add(work.spare[i], work.update[i], stored);
      }
    });
  }
  return measure;
}

Measure fuse_tile(const Tile& tile) {
  if (tile.from.coding == Coding::Dense && tile.to.coding == Coding::Affine) {
    return quantize_tile<NearestAffine>(tile);
  } else if (tile.from.coding == Coding::Dense && tile.to.coding == Coding::Mxfp4) {
    return quantize_tile<NearestMxfp4>(tile);
  }
  return with_codec(
      tile.to.coding, [&](DenseCodec) { return dequantize_tile(tile); },
      [&](auto codec) { return round_tile<decltype(codec)>(tile); });
}

Totals fuse_quantized(const Block& block, uint8_t* output) {
  Totals totals{0, 0, 0, true};
  for_each_tile(block, kTileCols, [&](const Tile& tile) {
    const Measure measure = fuse_tile(tile);
    tile.write(output);
    measure.finish(totals, tile.rows);
  });
  return totals;
}

// Calls `body(first, value)` for each group, with its first column in the tile and a function that
// gives its fused values.
template <typename Body>
inline void for_each_fused_group(const Tile& tile, Body body) {
  const Workspace& work = tile.work;
  for (size_t index = 0; index < tile.groups; ++index) {
    const Grid grid = tile.unpack(index);
    const size_t first = index * tile.from.group;
    if (tile.has_terms()) {
      tile.add_terms(index);
      tile.apply_terms(index, grid);
      body(first, [&](size_t i) { return work.values[i]; });
    } else {
      body(first, [&](size_t i) { return fma(work.levels[i], grid.scale, grid.bias); });
    }
  }
}

void add_row_squares(const Tile& tile, double* sums) {
  const size_t size = tile.from.group;
  Vec of_tile{};
  for_each_fused_group(tile, [&](size_t, auto value) {
    Vec partial[4] = {};
    for (size_t i = 0; i < size; i += 4) {
#pragma GCC unroll 4
      for (size_t k = 0; k < 4; ++k) {
        partial[k] = fma(value(i + k), value(i + k), partial[k]);
      }
    }
    of_tile += (partial[0] + partial[1]) + (partial[2] + partial[3]);
  });
  for (size_t row = 0; row < tile.rows; ++row) {
    sums[tile.first_row + row] += of_tile[row];
  }
}

// The partial sums of this many columns stay in the first-level cache.
constexpr size_t kSummedCols = 512;

// Each column has `kTileRows` partial sums, whatever the vector width, so that the order of the
// additions is the same on every instruction set. The last tile of those columns adds them up.
void add_column_squares(const Tile& tile, double* sums) {
  const size_t size = tile.from.group;
  Words* all = tile.work.output;
  if (tile.first_row == 0) {
    for (size_t row = 0; row < kTileRows; row += kLanes) {
      __builtin_memset(all + row / kLanes * kSummedCols, 0, tile.cols * sizeof(Words));
    }
  }
  Words* partial = all + tile.first_row % kTileRows / kLanes * kSummedCols;
  for_each_fused_group(tile, [&](size_t first, auto value) {
#pragma GCC unroll 4
    for (size_t i = 0; i < size; ++i) {
      partial[first + i] = Words(fma(value(i), value(i), Vec(partial[first + i])));
    }
  });
  if (tile.first_row + tile.rows < tile.block.rows) {
    return;
  }
  for (size_t col = 0; col < tile.cols; col += kLanes) {
    Vec sum{};
    for (size_t row = 0; row < kTileRows; row += kLanes) {
      Words square[kLanes];
      __builtin_memcpy(square, all + row / kLanes * kSummedCols + col, sizeof(square));
      transpose(square);
#pragma GCC unroll 16
      for (const Words& of_row : square) {
        sum += Vec(of_row);
      }
    }
    for (size_t lane = 0; lane < kLanes; ++lane) {
      sums[tile.first_col + col + lane] += sum[lane];
    }
  }
}

void quantized_square_sums(const Block& block, bool by_column, double* sums) {
  if (by_column) {
    for_each_tile(block, kSummedCols, [&](const Tile& tile) { add_column_squares(tile, sums); });
  } else {
    for_each_tile(block, kTileCols, [&](const Tile& tile) { add_row_squares(tile, sums); });
  }
}

}  // namespace
}  // namespace lorafuse::kernel
