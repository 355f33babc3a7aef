// A tile is the piece of a quantized block that is in lanes at one time: up to `kLanes` rows of up
// to `kTileCols` columns. It is decoded and updated one quantization group after another.
#pragma once

#include "codecs/codecs.h"
#include "measure.h"
#include "product.h"

namespace lorafuse::kernel {
namespace {

// The block's scratch memory, divided. The left factor follows it.
struct Workspace {
  Words input[kTileCols], extra[kTileCols], output[kTileCols];
  Vec levels[kLargestGroup], update[kLargestGroup], values[kLargestGroup], spare[kLargestGroup];
};
static_assert(sizeof(Workspace) <= kTileScratch * kTileRows * sizeof(float));

// A dense format takes its groups from the quantized one that it is converted from or to.
inline Format in_groups(const Format& format, const Format& other) {
  const uint32_t bits = static_cast<uint32_t>(8 * size_of(format.real));
  return format.coding == Coding::Dense ? Format{format.coding, format.real, bits, other.group}
                                        : format;
}

class Tile {
 public:
  Tile(const Block& block, size_t first_row, size_t first_col, size_t width)
      : block(block),
        work(*reinterpret_cast<Workspace*>(block.scratch)),
        from(in_groups(block.from, block.to)),
        to(in_groups(block.to, block.from)),
        first_row(first_row),
        first_col(first_col),
        rows(up_to(kLanes, first_row, block.rows).count),
        cols(up_to(width, first_col, block.cols).count),
        groups(cols / from.group),
        left_(reinterpret_cast<Words*>(&work + 1)) {
    for_each_part(from, work.input, [&](size_t part, Rows place, Words* words) {
      to_lanes(block.input, place, input[part] = words);
    });
    for_each_part(to, work.output, [&](size_t part, Rows, Words* words) { output[part] = words; });
    if (block.rank) {
      to_lanes(block.left, floats(block.rank, 0, block.rank), left_);
    }
    if (block.extra) {
      to_lanes(block.extra, floats(block.cols, first_col, cols), work.extra);
    }
    if (block.row_gain) {
      row_gain_ = load<Vec>(block.row_gain + first_row, rows);
    }
  }

  bool has_gain() const { return block.row_gain || block.col_gain; }
  bool has_terms() const { return block.rank || block.extra || has_gain(); }

  // Puts a group's old levels in `work.levels`, and returns their grid.
  [[gnu::noinline]] Grid unpack(size_t group) const {
    return with_codec(from.coding,
                      [&](auto codec) { return codec.unpack(from, input, group, work.levels); });
  }

  // Puts a group's share of left . right + extra in `work.update`.
  [[gnu::noinline]] void add_terms(size_t group) const {
    const size_t size = from.group, first = group * size;
    multiply_lanes(block, left_, first_col + first, size, work.update);
    for (size_t i = 0; block.extra && i < size; ++i) {
      work.update[i] += Vec(work.extra[first + i]);
    }
  }

  // After those two, this puts the old values in `work.spare` and the new ones in `work.values`,
  // and makes `work.update` the whole change, gains included.
  [[gnu::noinline]] void apply_terms(size_t group, const Grid& grid) const {
    const size_t size = from.group;
    const float* col_gain = block.col_gain ? block.col_gain + first_col + group * size : nullptr;
    const bool is_scaled = has_gain();
    for (size_t i = 0; i < size; ++i) {
      const Vec weight = work.levels[i] * grid.scale + grid.bias, added = work.update[i];
      work.spare[i] = weight;
      if (is_scaled) {
        const Vec gain = col_gain ? row_gain_ + col_gain[i] : row_gain_;
        work.values[i] = fma(weight, gain, added);
        work.update[i] = fma(weight, gain - 1, added);
      } else {
        work.values[i] = apply(weight, added);
      }
    }
  }

  // A hash of each row's stored bytes.
  Words fingerprint() const {
    Words hash{};
    for_each_part(from, work.input, [&](size_t, Rows place, const Words* words) {
      for (size_t i = 0; i < (place.bytes + 3) / 4; ++i) {
        hash = (hash << 5 | hash >> 27) + words[i];
      }
    });
    return hash;
  }

  // Moves what was packed into `output` to its place in the resulting block.
  void write(uint8_t* result) const {
    for_each_part(to, work.output,
                  [&](size_t, Rows place, Words* words) { from_lanes(words, place, result); });
  }

  const Block& block;
  Workspace& work;
  const Format from, to;
  const size_t first_row, first_col, rows, cols, groups;
  Parts input{}, output{};

 private:
  // The place of `count` columns of the tile's rows, in a matrix of floats that is `width` wide.
  Rows floats(size_t width, size_t first, size_t count) const {
    return {(first_row * width + first) * 4, width * 4, rows, count * 4};
  }

  // Calls `body(part, place, words)` with each part's place in the block and its share of `words`.
  template <typename Body>
  void for_each_part(const Format& format, Words* words, Body body) const {
    const Layout layout =
        with_codec(format.coding, [&](auto codec) { return codec.layout(format); });
    size_t start = 0;
    for (size_t part = 0; part < kParts && layout.bytes[part]; ++part) {
      const size_t bytes = layout.bytes[part], stride = block.cols / format.group * bytes;
      const Rows place{start + first_row * stride + first_col / format.group * bytes, stride, rows,
                       cols / format.group * bytes};
      body(part, place, words);
      start += block.rows * stride;
      words += place.words();
    }
  }

  Words* left_;
  Vec row_gain_{};
};

}  // namespace
}  // namespace lorafuse::kernel
