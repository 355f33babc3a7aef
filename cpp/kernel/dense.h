// Fuses a dense block into a dense result, a strip of rows at a time. A strip's update lives in
// scratch memory that stays in the cache, so the weight itself is read once and written once.
#pragma once

#include "floats.h"
#include "measure.h"
#include "product.h"

namespace lorafuse::kernel {
namespace {

// The block's scratch memory, divided.
struct Scratch {
  explicit Scratch(const Block& block)
      : stride(row_lines(block.cols) * kPanel),
        strip(block.scratch),
        weights(strip + kStrip * stride),
        targets(weights + stride) {}

  size_t stride;
  float* strip;
  float* weights;  // a row of W
  float* targets;  // what it should become
};

// Calls `body(row, product)` for each row of the block, with that row of left . right.
template <typename Body>
void for_each_row(const Block& block, const Scratch& scratch, Body body) {
  for (size_t first = 0; first < block.rows; first += kStrip) {
    const Range rows = up_to(kStrip, first, block.rows);
    multiply_strip(block, rows, {0, block.cols}, scratch.strip, scratch.stride);
    for (size_t row = 0; row < rows.count; ++row) {
      body(first + row, scratch.strip + row * scratch.stride);
    }
  }
}

// Fills the scratch row's weights and targets, and turns `change` from the product into the whole
// difference between them.
void work_out_row(const Block& block, size_t row, const Scratch& scratch, float* change) {
  const Float type = block.from.real;
  decode_floats(type, block.input + row * block.cols * size_of(type), block.cols, scratch.weights);
  const bool has_gain = block.row_gain || block.col_gain;
  const Vec row_gain = splat(block.row_gain ? block.row_gain[row] : 0);
  for_each_vector(block.cols, [&](size_t at, size_t count) {
    const Vec weight = load<Vec>(scratch.weights + at);
    Vec added = load<Vec>(change + at);
    if (block.extra) {
      added += load<Vec>(block.extra + row * block.cols + at, count);
    }
    if (has_gain) {
      const Vec gain = block.col_gain ? row_gain + load<Vec>(block.col_gain + at, count) : row_gain;
      store(scratch.targets + at, fma(weight, gain, added));
      store(change + at, fma(weight, gain - 1, added));
    } else {
      store(scratch.targets + at, apply(weight, added));
      store(change + at, added);
    }
  });
}

// Sums in a panel's worth of lanes, whatever the vector width, so that the order of the additions
// is the same on every instruction set.
template <typename Values>
double row_square_sum(size_t cols, Values values) {
  Vec sums[kPanel / kLanes] = {};
  size_t first = 0;
  for (; first + kPanel <= cols; first += kPanel) {
#pragma GCC unroll 16
    for (size_t v = 0; v < kPanel / kLanes; ++v) {
      const Vec value = values(first + v * kLanes, kLanes);
      sums[v] = fma(value, value, sums[v]);
    }
  }
  for_each_vector(cols - first, [&](size_t at, size_t count) {
    const Vec value = values(first + at, count);
    sums[at / kLanes] = fma(value, value, sums[at / kLanes]);
  });
  double sum = 0;
  for (size_t lane = 0; lane < kPanel; ++lane) {
    sum += sums[lane / kLanes][lane % kLanes];
  }
  return sum;
}

// The same for a dense row plus its product.
template <Float Type>
double updated_square_sum(const uint8_t* input, const float* product, size_t cols) {
  return row_square_sum(cols, [&](size_t at, size_t count) {
    return load_as<Type>(input, at, count) + load<Vec>(product + at);
  });
}

// The common cases, LoRA and DoRA on a dense weight that keeps its type, in one loop.
template <Float Type, bool HasGain>
inline void add_row(const uint8_t* input, const float* product, float row_gain, float product_gain,
                    size_t cols, uint8_t* output, Measure& measure) {
  const Vec gain = splat(row_gain);
  Measure sums = measure;
  for_each_vector(cols, [&](size_t at, size_t count) {
    const Vec weight = load_as<Type>(input, at, count);
    const Vec added = HasGain ? load<Vec>(product + at) * product_gain : load<Vec>(product + at);
    const Vec target = HasGain ? fma(weight, gain, added) : apply(weight, added);
    const Vec change = HasGain ? fma(weight, gain - 1, added) : added;
    // The measure sees a NaN in the weight or the change, so the store need not keep it.
    sums.add(weight, change, store_as<Type, false>(output, at, target, count));
  });
  measure = sums;
}

// Without a row's norm to wait for, the block can be taken this many columns at a time. A strip's
// product then stays in the first-level cache, and its part of the right factor in the second.
constexpr size_t kBandCols = 256;

// Adds the product in scratch memory to its rectangle. Kept apart from the code that computes the
// product, it has registers for its constants.
template <Float Type, bool HasGain>
[[gnu::noinline, gnu::flatten]] Measure add_strip(const Block& block, Range rows, Range cols,
                                                  size_t stride, uint8_t* output) {
  const size_t row_bytes = block.cols * size_of(Type);
  Measure measure;
  for (size_t row = rows.first; row < rows.first + rows.count; ++row) {
    const size_t offset = row * row_bytes + cols.first * size_of(Type);
    // The processor does not foresee the jumps from row to row.
    for (size_t at = 0; row + kStrip < block.rows && at < cols.count * size_of(Type); at += 64) {
      __builtin_prefetch(block.input + offset + kStrip * row_bytes + at, 0, 2);
    }
    add_row<Type, HasGain>(block.input + offset, block.scratch + (row - rows.first) * stride,
                           HasGain ? block.row_gain[row] : 1, 1, cols.count, output + offset,
                           measure);
  }
  return measure;
}

template <Float Type>
void add_in_bands(const Block& block, uint8_t* output, Totals& totals) {
  const auto add = block.row_gain ? add_strip<Type, true> : add_strip<Type, false>;
  const size_t stride = row_lines(block.cols < kBandCols ? block.cols : kBandCols) * kPanel;
  for (size_t col = 0; col < block.cols; col += kBandCols) {
    const Range cols = up_to(kBandCols, col, block.cols);
    for (size_t first = 0; first < block.rows; first += kStrip) {
      const Range rows = up_to(kStrip, first, block.rows);
      multiply_strip(block, rows, cols, block.scratch, stride);
      add(block, rows, cols, stride, output).finish(totals);
    }
  }
}

// DoRA: rescales a row of W + left . right to its magnitude.
template <Float Type>
void rescale_row(const Block& block, size_t row, const float* product, uint8_t* output,
                 Totals& totals) {
  const uint8_t* input = block.input + row * block.cols * size_of(Type);
  const double norm = __builtin_sqrt(updated_square_sum<Type>(input, product, block.cols));
  const double rescale = block.magnitudes[row] / norm;
  Measure measure;
  add_row<Type, true>(input, product, static_cast<float>(1 + block.strength * (rescale - 1)),
                      static_cast<float>(block.strength * rescale), block.cols, output, measure);
  measure.finish(totals);
}

template <Float Type>
void store_row(const Scratch& scratch, const float* change, size_t cols, bool is_cast,
               uint8_t* output, Totals& totals) {
  Measure measure;
  for_each_vector(cols, [&](size_t at, size_t count) {
    const Vec weight = load<Vec>(scratch.weights + at);
    const Vec stored = store_as<Type>(output, at, load<Vec>(scratch.targets + at), count);
    if (is_cast) {
      measure.watch_cast(weight, stored);
    } else {
      measure.add(weight, load<Vec>(change + at), stored);
    }
  });
  measure.finish(totals);
}

Totals fuse_dense(const Block& block, uint8_t* output) {
  const Scratch scratch(block);
  const bool is_low_rank = !block.col_gain && !block.extra;
  const bool is_cast = is_low_rank && !block.row_gain && block.rank == 0;
  const bool is_plain = is_low_rank && !is_cast && block.from.real == block.to.real;
  Totals totals{0, 0, 0, true};
  with_type(block.to.real, [&](auto tag) {
    constexpr Float Type = decltype(tag)::type;
    if (is_plain && !block.magnitudes) {
      return add_in_bands<Type>(block, output, totals);
    }
    for_each_row(block, scratch, [&](size_t row, float* change) {
      const size_t offset = row * block.cols * size_of(Type);
      if (block.magnitudes) {
        return rescale_row<Type>(block, row, change, output + offset, totals);
      }
      work_out_row(block, row, scratch, change);
      store_row<Type>(scratch, change, block.cols, is_cast, output + offset, totals);
    });
  });
  return totals;
}

void dense_square_sums(const Block& block, bool by_column, double* sums) {
  const Scratch scratch(block);
  const bool is_plain = !block.row_gain && !block.col_gain && !block.extra;
  for_each_row(block, scratch, [&](size_t row, float* change) {
    if (is_plain && !by_column) {
      return with_type(block.from.real, [&](auto tag) {
        const uint8_t* input = block.input + row * block.cols * size_of(tag.type);
        sums[row] = updated_square_sum<decltype(tag)::type>(input, change, block.cols);
      });
    }
    work_out_row(block, row, scratch, change);
    if (!by_column) {
      sums[row] = row_square_sum(block.cols, [&](size_t at, size_t count) {
        return load<Vec>(scratch.targets + at, count);
      });
      return;
    }
    for (size_t col = 0; col < block.cols; ++col) {
      const double value = scratch.targets[col];
      sums[col] += value * value;
    }
  });
}

}  // namespace
}  // namespace lorafuse::kernel
