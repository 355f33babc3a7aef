// The ways in which a group's grid can follow its update. A codec picks the one that it can store.
//
// A grid moves as little as it can. The old values lie exactly on the old grid, and on a new one
// every value is rounded afresh, however small its update.
#pragma once

#include "floats.h"
#include "group.h"
#include "levels.h"

namespace lorafuse::kernel {
namespace {

// For codes from 0 up with a scale and a bias, both of the type `to.real`.
inline Grid move_scale_and_bias(const Format& from, const Format& to, Group& group,
                                const Summary& summary) {
  const Float type = to.real;
  const Grid old = group.grid;
  const float top = static_cast<float>((1 << to.bits) - 1);
  const int anchor = to.bits >= from.bits ? group.anchor : -1;

  // The part of the update that is linear in the codes, as a row's gain is, moves the grid itself.
  Vec scale = nearest(type, old.scale + summary.slope);
  Vec bias = old.bias + summary.mean_update - (scale - old.scale) * summary.mean_level;
  if (anchor >= 0) {
    // The bias carries this column's update, in steps far finer than a code's.
    bias = old.bias + group.update[anchor] - (scale - old.scale) * group.levels[anchor];
    const Vec edge = binade(bias);
    const Vec dithered = bias + edge * epsilon(type) * (group.draws.next() * Draws::kUnit);
    // Steps are finer below a power of two, so a dither that crossed one would not average out.
    bias = select(abs(dithered) < edge, bias, dithered);
  }
  bias = nearest(type, bias);
  if (to.bits > from.bits) {
    // A power of two divides exactly, so a wider grid holds every old value.
    scale = nearest(type, scale / static_cast<float>(1 << (to.bits - from.bits)));
  }

  // The grid stays unless a value is more than a step past its ends, or it has become too coarse.
  const Vec low = summary.low, high = summary.high, even_step = (high - low) / top;
  const Vec first = bias - old.bias, last = first + top * scale;
  const Vec overshoot = greater(lesser(first, last) - low, high - greater(first, last));
  const Vec slack = epsilon(type) * greater(abs(old.bias + low), abs(old.bias + high));
  const Ints fits = to.bits < from.bits ? Ints{}
                                        : (overshoot <= even_step + slack) &
                                              (abs(scale) <= even_step * (1 + 2 / top) + slack);
  if (!any(~fits)) {
    return {scale, bias};
  }
  const Vec new_scale = nearest(type, even_step);
  Vec new_bias = old.bias + low;
  if (anchor >= 0) {
    // A new grid moves by up to half a step, so that the anchor lies on it.
    const Vec place = clamp((group.heights[anchor] - low) / new_scale, Vec{}, splat(top));
    new_bias += (place - nearest_integer(place)) * new_scale;
  }
  return {select(fits, scale, new_scale), select(fits, bias, nearest(type, new_bias))};
}

// For levels that are symmetric about zero, with a scale and no bias. `Scale::closest(x)` is the
// positive scale nearest to x that can be stored. `Scale::at_least(x)` is the least one that is no
// less than x, or infinity if there is none.
template <typename Scale, typename Levels>
inline Grid move_scale(const Format& from, const Format& to, const Group& group,
                       const Summary& summary, Levels levels) {
  const Vec scale = Scale::closest(group.grid.scale + summary.slope);
  // That scale stays unless a value is over half a step past the ends, or half of it would do.
  const Vec size = greater(abs(summary.low), abs(summary.high)), top = splat(levels.highest);
  const Vec reach = scale * (top + 0.5f / levels.density(top));
  const Ints fits = from.coding == to.coding ? (size <= reach) & (size + size > reach) : Ints{};
  return {select(fits, scale, Scale::at_least(size / top))};
}

}  // namespace
}  // namespace lorafuse::kernel
