// Decode, update, encode and measure, a strip of rows at a time. A strip's update lives in scratch
// memory that stays in the cache, so the weight itself is read once and written once.
#include "kernel.h"

#include "codes.h"
#include "product.h"
#include "rounding.h"
#include "simd.h"

namespace lorafuse::kernel {
namespace {

// The block's scratch memory, divided.
struct Scratch {
  explicit Scratch(const Block& block)
      : stride(row_lines(block.cols) * kPanel),
        strip(block.scratch),
        weights(strip + kStrip * stride),
        targets(weights + stride),
        unpacked{reinterpret_cast<uint8_t*>(targets + stride), targets + 2 * stride,
                 targets + 3 * stride} {}

  size_t stride;
  float* strip;
  float* weights;  // a row of W
  float* targets;  // what it should become
  Unpacked unpacked;
};

// Running sums of one row.
struct Measure {
  void add(Vec weight, Vec change, Vec stored) {
    const Vec moved = stored - weight, off = moved - change;
    kept = fma(moved, change, kept);
    update = fma(change, change, update);
    error = fma(off, off, error);
    watch(stored);
  }

  // Zero times infinity or NaN is NaN, and stays so.
  void watch(Vec stored) { poison = fma(stored, Vec{}, poison); }

  void finish(Totals& totals) const {
    totals.kept += total(kept);
    totals.update += total(update);
    totals.error += total(error);
    totals.finite &= total(poison) == 0;
  }

  Vec kept{}, update{}, error{}, poison{};
};

// Subtracting the negation keeps a weight of -0 as it is when the change is zero.
inline Vec apply(Vec weight, Vec change) { return weight - (Vec{} - change); }

// Calls `body(row, product)` for each row of the block, with that row of left . right.
template <typename Body>
void for_each_row(const Block& block, const Scratch& scratch, Body body) {
  for (size_t first = 0; first < block.rows; first += kStrip) {
    const size_t rows = block.rows - first < kStrip ? block.rows - first : kStrip;
    multiply_strip(block, first, rows, scratch.strip, scratch.stride);
    for (size_t row = 0; row < rows; ++row) {
      body(first + row, scratch.strip + row * scratch.stride);
    }
  }
}

// Fills the scratch row's weights and targets, and turns `change` from the product into the whole
// difference between them.
void work_out_row(const Block& block, size_t row, const Scratch& scratch, float* change) {
  decode_row(block, row, scratch.unpacked, scratch.weights);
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
void add_row(const uint8_t* input, const float* product, float row_gain, float product_gain,
             size_t cols, uint8_t* output, Totals& totals) {
  const Vec gain = splat(row_gain);
  Measure measure;
  for_each_vector(cols, [&](size_t at, size_t count) {
    const Vec weight = load_as<Type>(input, at, count);
    const Vec added = HasGain ? load<Vec>(product + at) * product_gain : load<Vec>(product + at);
    const Vec target = HasGain ? fma(weight, gain, added) : apply(weight, added);
    const Vec change = HasGain ? fma(weight, gain - 1, added) : added;
    measure.add(weight, change, store_as<Type>(output, at, target, count));
  });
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
      // A mask may hold infinities. Only a value that the cast made infinite is a fault.
      measure.watch(select(weight - weight == 0, stored, Vec{}));
    } else {
      measure.add(weight, load<Vec>(change + at), stored);
    }
  });
  measure.finish(totals);
}

template <Float Type>
void quantize_row(const Block& block, size_t row, const Scratch& scratch, const float* change,
                  uint8_t* output, Totals& totals) {
  Measure measure;
  // Codes cannot hold an infinity, so it has to be caught before it is rounded.
  for_each_vector(block.cols,
                  [&](size_t at, size_t) { measure.watch(load<Vec>(scratch.targets + at)); });
  if (total(measure.poison) == 0) {
    const RowParts parts = locate(block.to, block, row);
    const bool has_grid = block.from.coding == Coding::Affine;
    round_row<Type>(block, row, scratch.unpacked, has_grid ? change : scratch.targets);
    const size_t groups = block.cols / block.to.group;
    pack(scratch.unpacked.codes, block.to.bits, block.cols, output + parts.codes);
    encode_floats(block.to.real, scratch.unpacked.scales, groups, output + parts.scales);
    encode_floats(block.to.real, scratch.unpacked.biases, groups, output + parts.biases);
    decode_affine(scratch.unpacked, block.cols, block.to.group, scratch.targets);
    for_each_vector(block.cols, [&](size_t at, size_t) {
      measure.add(load<Vec>(scratch.weights + at), load<Vec>(change + at),
                  load<Vec>(scratch.targets + at));
    });
  }
  measure.finish(totals);
}

Totals fuse(const Block& block, uint8_t* output) {
  const Scratch scratch(block);
  const bool is_low_rank = !block.col_gain && !block.extra;
  const bool is_cast = is_low_rank && !block.row_gain && block.rank == 0;
  const bool is_plain = is_low_rank && !is_cast && block.from.coding == Coding::Dense &&
                        block.to.coding == Coding::Dense && block.from.real == block.to.real;
  Totals totals{0, 0, 0, true};
  with_type(block.to.real, [&](auto tag) {
    constexpr Float Type = decltype(tag)::type;
    for_each_row(block, scratch, [&](size_t row, float* change) {
      const size_t offset = row * block.cols * size_of(Type);
      if (block.magnitudes) {
        const uint8_t* input = block.input + offset;
        const double norm = __builtin_sqrt(updated_square_sum<Type>(input, change, block.cols));
        const double rescale = block.magnitudes[row] / norm;
        return add_row<Type, true>(
            input, change, static_cast<float>(1 + block.strength * (rescale - 1)),
            static_cast<float>(block.strength * rescale), block.cols, output + offset, totals);
      }
      if (is_plain) {
        const auto add = block.row_gain ? add_row<Type, true> : add_row<Type, false>;
        const float gain = block.row_gain ? block.row_gain[row] : 1;
        return add(block.input + offset, change, gain, 1, block.cols, output + offset, totals);
      }
      work_out_row(block, row, scratch, change);
      if (block.to.coding == Coding::Dense) {
        store_row<Type>(scratch, change, block.cols, is_cast, output + offset, totals);
      } else {
        quantize_row<Type>(block, row, scratch, change, output, totals);
      }
    });
  });
  return totals;
}

void square_sums(const Block& block, bool by_column, double* sums) {
  const Scratch scratch(block);
  for (size_t i = 0; i < (by_column ? block.cols : block.rows); ++i) {
    sums[i] = 0;
  }
  const bool is_plain =
      block.from.coding == Coding::Dense && !block.row_gain && !block.col_gain && !block.extra;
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

const Kernels LORAFUSE_KERNELS{fuse, square_sums};

}  // namespace lorafuse::kernel
