// What the codecs and the rounding exchange: one quantization group, of one row in each lane.
#pragma once

#include "simd.h"

namespace lorafuse::kernel {
namespace {

// A stored value is `level * scale + bias`.
struct Grid {
  Vec scale;
  Vec bias = -Vec{};  // Adding -0 changes no value, and not even the sign of a zero.
};

// The most parts that a block can have.
constexpr size_t kParts = 3;

// How many bytes a quantization group takes in each part.
struct Layout {
  size_t bytes[kParts];
};

// The bytes of each part of a tile, in lanes.
using Parts = Words* [kParts];

inline Words mix(Words x) {
  x = (x ^ (x >> 16)) * 0x21f0aaadu;
  x = (x ^ (x >> 15)) * 0x735a2d97u;
  return x ^ (x >> 15);
}

// A group's random numbers: the values of a quadratic with random coefficients, modulo 2^32. Any
// three are independent, which gives every weighted sum of rounding errors the same mean and
// variance as fully independent numbers would. Each costs only two additions.
struct Draws {
  // Times this, a draw is uniform between -0.5 and 0.5.
  static constexpr float kUnit = 0x1p-32f;

  Vec next() { return to_floats(state += step += bend); }

  // The same as `count` calls of `next`.
  void skip(size_t count) {
    const uint32_t n = static_cast<uint32_t>(count);
    state += step * n + bend * (n * (n + 1) / 2);
    step += bend * n;
  }

  Words state, step, bend;
};

struct Group {
  size_t size;
  Grid grid;          // the old one
  const Vec* levels;  // the old ones
  const Vec* update;  // what is to be added to the values
  // The values that are wanted, less the old bias, so that a large bias costs no precision.
  Vec* heights;
  int anchor;  // the position whose update a bias should carry, or -1
  Draws draws;
};

// What a codec may choose a group's new grid by.
struct Summary {
  Vec low, high;  // of the heights
  Vec mean_level, mean_update;
  Vec slope;     // of the line that fits the update best, as a function of the old levels
  Vec residual;  // the update's mean square about that line
  Vec energy;    // the sum of its squares
};

// Fills the group's heights, and summarizes it.
inline Summary summarize(const Group& group) {
  const Vec scale = group.grid.scale, *levels = group.levels, *update = group.update;
  Vec low = splat(__builtin_inff()), high = -low, *heights = group.heights;
  Vec level_sum{}, level_squares{}, update_sum{}, energy{}, products{};
  const size_t size = group.size;
#pragma GCC unroll 4
  for (size_t i = 0; i < size; ++i) {
    const Vec level = levels[i], change = update[i], height = fma(level, scale, change);
    heights[i] = height;
    low = lesser(height, low);
    high = greater(height, high);
    level_sum += level;
    level_squares = fma(level, level, level_squares);
    update_sum += change;
    energy = fma(change, change, energy);
    products = fma(level, change, products);
  }
  const float share = 1.0f / static_cast<float>(size);
  const Vec mean_level = level_sum * share, mean_update = update_sum * share;
  const Vec variation = fma(-mean_level, level_sum, level_squares);
  const Vec covariation = fma(-mean_level, update_sum, products);
  const Vec slope = select(variation > 0, covariation / variation, Vec{});
  const Vec residual = (energy - slope * covariation) * share - mean_update * mean_update;
  // Adding zero gives a zero the same sign on every instruction set.
  return {low + 0.0f, high + 0.0f, mean_level, mean_update, slope, residual, energy};
}

}  // namespace
}  // namespace lorafuse::kernel
