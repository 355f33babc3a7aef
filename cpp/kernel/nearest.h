// Quantizes a dense group as `mx.quantize` does, on its grid and to the nearest level.
//
// Dense values lie on no grid, so the nearest level is right on average, and needs no dither. The
// operations are MLX's own in f32, so a weight with no update gets the bytes that MLX gives it.
#pragma once

#include "tile.h"

namespace lorafuse::kernel {
namespace {

// The grid starts at the value that is furthest from zero, and has a level at zero.
class NearestAffine {
 public:
  using Codec = AffineCodec;

  NearestAffine(const Format& to, Vec low, Vec high) : top_(splat(Codec::levels(to).highest)) {
    const Ints starts_low = abs(low) > abs(high);
    const Vec edge = select(starts_low, low, high);
    const Vec size = greater((high - low) / top_, splat(1e-7f));
    const Vec step = select(starts_low, size, -size), steps = abs(edge / step);
    // From 2^23 on, every float is an integer.
    const Vec whole = select(steps < 0x1p23f, (steps + 0x1p23f) - 0x1p23f, steps);
    exact_ = {select(whole == 0, step, edge / -whole), select(whole == 0, Vec{}, edge)};
    stored = {nearest(to.real, exact_.scale), nearest(to.real, exact_.bias)};
  }

  Vec level(Vec value) const {
    return nearest_integer(clamp((value - exact_.bias) / exact_.scale, Vec{}, top_));
  }

  Grid stored;

 private:
  Vec top_;
  // MLX chooses the codes before it rounds the scale and the bias.
  Grid exact_;
};

// The scale is the least power of two that clips no value.
class NearestMxfp4 {
 public:
  using Codec = SmallFloatCodec<E2M1, PowerScale>;

  NearestMxfp4(const Format&, Vec low, Vec high) {
    const Vec size = greater(abs(low), abs(high));
    const Vec scale = PowerScale::at_least(size / E2M1::highest);
    per_unit_ = 1 / scale;
    stored = {select(size == 0, Vec{}, scale)};
  }

  // A negative value keeps its sign when it is rounded to zero.
  Vec level(Vec value) const {
    const Vec size = E2M1::nearest(abs(value) * per_unit_, Vec{}, 1);
    return select(value < 0, -size, size);
  }

  Grid stored;

 private:
  Vec per_unit_;
};

template <typename Nearest>
[[gnu::noinline]] Measure quantize_tile(const Tile& tile) {
  Workspace& work = tile.work;
  const size_t size = tile.to.group;
  const bool has_terms = tile.has_terms();
  const Vec* values = has_terms ? work.values : work.levels;
  Measure measure;
  for (size_t index = 0; index < tile.groups; ++index) {
    const Grid old = tile.unpack(index);
    if (has_terms) {
      tile.add_terms(index);
      tile.apply_terms(index, old);
    }
    Vec low = splat(__builtin_inff()), high = -low, sum{};
#pragma GCC unroll 4
    for (size_t i = 0; i < size; ++i) {
      low = lesser(values[i], low);
      high = greater(values[i], high);
      sum += values[i];
    }
    const Nearest rule(tile.to, low, high);
    const Grid grid = rule.stored;
    // Codes cannot hold NaN or infinity, so those have to be caught here.
    measure.watch(sum + grid.scale + grid.bias);
#pragma GCC unroll 4
    for (size_t i = 0; i < size; ++i) {
      work.levels[i] = rule.level(values[i]);
    }
    for (size_t i = 0; has_terms && i < size; ++i) {
      measure.add(work.spare[i], work.update[i], fma(work.levels[i], grid.scale, grid.bias));
    }
    Nearest::Codec::pack(tile.to, tile.output, index, grid, work.levels);
  }
  return measure;
}

}  // namespace
}  // namespace lorafuse::kernel
