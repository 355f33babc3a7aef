// How the grids of a ggml block follow its update.
//
// They move as little as they can. First the block's scale and bias take the part of the update
// that they can carry. A group that then does not fit its grid gets other multipliers, and only if
// that fails is the whole block laid out afresh.
#pragma once

#include "packing.h"

namespace lorafuse::kernel::ggml {
namespace {

// How far a value may lie past an end of its grid, in gaps. The rounding makes up for it.
constexpr float kOvershoot = 0.95f;
// How far the ends may move for the sake of an anchor, in gaps.
constexpr float kAnchorReach = 0.75f;
// How much coarser a grid may be than its values need. `verify` relies on it.
constexpr float kCoarsest = 1.5f;

inline Vec ratio(Vec a, Vec b) { return select(b != 0, a / b, Vec{}); }

// An f16 that is no less than x, which must not be negative.
inline Vec half_at_least(Vec x) {
  return nearest(Float::F16, fma(x, splat(1 + 0x1p-10f), splat(0x1p-25f)));
}

// The least integer from 0 to `top` that is no less than x, or else `top`.
inline Vec integer_at_least(Vec x, float top) {
  const Vec inside = clamp(x, Vec{}, splat(top)), rounded = nearest_integer(inside);
  return select(rounded < inside, rounded + 1, rounded);
}

// Where neither the values nor the grid change, the codes stay.
inline Ints is_untouched(Grid old, Grid grid, const Summary& summary) {
  return (summary.energy == 0) & (grid.scale == old.scale) & (grid.bias == old.bias);
}

// The updated values of one block, and the choice of grids for them.
template <typename Levels>
class Fit {
 public:
  // Both arrays have an element for each group.
  Fit(const Type& type, Levels levels, size_t groups, const Grid* old, const Summary* summaries)
      : type_(type), levels_(levels), groups_(groups), old_(old), summaries_(summaries) {}

  // Moves the old grids. `anchor` is a position in the block, or -1, and `heights` are the block's.
  void follow(Grids& grids, int anchor, const Vec* heights) const {
    const Grid before = grids.unit;
    carry_trend(grids);
    if (anchor >= 0) {
      carry_anchor(grids, static_cast<size_t>(anchor) / type_.group, heights[anchor]);
    }
    Vec energy{}, size{};
    for (size_t j = 0; j < groups_; ++j) {
      energy += summaries_[j].energy;
      size = greater(greater(high(j), -low(j)), size);
    }
    grids.unit = {select(energy == 0, before.scale, nearest(Float::F16, grids.unit.scale)),
                  select(energy == 0, before.bias, nearest(Float::F16, grids.unit.bias))};

    // A small group cannot have a grid that is much finer than one multiple of the block's.
    const float share = type_.has_multipliers() ? kCoarsest / type_.top_multiplier : 0;
    const Vec slack = fma(size, splat(share / levels_.widest_gap), splat(0x1p-23f));
    Ints fails{};
    for (size_t j = 0; j < groups_; ++j) {
      const Ints misfits = ~(stays(grids.of(j), j) | fits(grids.of(j), j, slack));
      if (any(misfits)) {
        choose_multipliers(grids, j, misfits);
        fails |= misfits & ~fits(grids.of(j), j, slack);
      }
    }
    if (any(fails)) {
      lay_out(grids, fails);
    }
  }

  // Gives these lanes the finest grids that span their values.
  [[gnu::noinline]] void lay_out(Grids& grids, Ints lanes) const {
    const float top = type_.top_multiplier;
    Vec depth{}, step{};
    for (size_t j = 0; j < groups_; ++j) {
      depth = greater(-low(j), depth);
    }
    const Vec bias = type_.has_bias() ? -half_at_least(depth / top) : -Vec{};
    for (size_t j = 0; j < groups_; ++j) {
      step = greater(abs(finest_scale(j, bias * bias_multiplier(j, bias))), step);
    }
    grids.unit = {select(lanes, half_at_least(step / top), grids.unit.scale),
                  select(lanes, bias, grids.unit.bias)};
    for (size_t j = 0; j < groups_; ++j) {
      choose_multipliers(grids, j, lanes);
    }
  }

 private:
  Vec low(size_t j) const { return summaries_[j].low + old_[j].bias; }
  Vec high(size_t j) const { return summaries_[j].high + old_[j].bias; }

  Ints stays(Grid grid, size_t j) const { return is_untouched(old_[j], grid, summaries_[j]); }

  // The part of the update that is linear in the values, as a row's gain is, moves the grids.
  void carry_trend(Grids& grids) const {
    Vec products{}, squares{};
    for (size_t j = 0; j < groups_; ++j) {
      products = fma(summaries_[j].slope, old_[j].scale, products);
      squares = fma(old_[j].scale, old_[j].scale, squares);
    }
    const Vec scale = grids.unit.scale;
    grids.unit.scale = nearest(Float::F16, fma(scale, ratio(products, squares), scale));
    if (!type_.has_bias()) {
      return;
    }
    products = squares = Vec{};
    for (size_t j = 0; j < groups_; ++j) {
      const Vec multiplier = grids.multipliers[j].bias,
                widening = grids.of(j).scale - old_[j].scale;
      const Vec rest = fma(-widening, summaries_[j].mean_level, summaries_[j].mean_update);
      products = fma(rest, multiplier, products);
      squares = fma(multiplier, multiplier, squares);
    }
    grids.unit.bias += ratio(products, squares);
  }

  // Moves the block's bias, or else its scale, so that a level of group `j` falls on `height`. If
  // that would move the other values too far it goes part of the way, and the rest is lost.
  void carry_anchor(Grids& grids, size_t j, Vec height) const {
    const Grid grid = grids.of(j);
    const Vec position = ratio(height + (old_[j].bias - grid.bias), grid.scale);
    const Vec inside = clamp(position, splat(levels_.lowest), splat(levels_.highest));
    const Vec level = levels_.nearest(inside, Vec{}, 1), miss = position - level;
    Grid& unit = grids.unit;
    if (type_.has_bias()) {
      const Vec limit = 0.5f * abs(unit.scale);
      unit.bias += clamp(ratio(miss * grid.scale, grids.multipliers[j].bias), -limit, limit);
    } else {
      const Vec limit = splat(kAnchorReach * levels_.widest_gap / -levels_.lowest);
      // A level at or next to zero hardly moves with the scale.
      const Vec change = select(abs(level) > levels_.widest_gap / 2.5f, miss / level, Vec{});
      unit.scale = fma(unit.scale, clamp(change, -limit, limit), unit.scale);
    }
  }

  // The least scale that spans a group. With no bias, it is negative if that turns the longer side
  // of the levels to the larger values.
  Vec finest_scale(size_t j, Vec bias) const {
    const float up = 1 / levels_.highest;
    if (type_.has_bias()) {
      return (high(j) - bias) * up;
    }
    const float down = 1 / levels_.lowest;
    const Vec upright = greater(high(j) * up, low(j) * down);
    const Vec turned = greater(low(j) * -up, high(j) * -down);
    return select(turned < upright, -turned, upright);
  }

  Ints fits(Grid grid, size_t j, Vec slack) const {
    const float reach = kOvershoot * levels_.widest_gap;
    const Vec first = fma(grid.scale, splat(levels_.lowest - reach), grid.bias);
    const Vec last = fma(grid.scale, splat(levels_.highest + reach), grid.bias);
    const Vec needed = abs(finest_scale(j, lesser(low(j), Vec{})));
    return (lesser(first, last) <= low(j)) & (high(j) <= greater(first, last)) &
           (abs(grid.scale) <= fma(needed, splat(kCoarsest), slack));
  }

  Vec bias_multiplier(size_t j, Vec unit) const {
    return integer_at_least(ratio(lesser(low(j), Vec{}), unit), type_.top_multiplier);
  }

  [[gnu::noinline]] void choose_multipliers(Grids& grids, size_t j, Ints lanes) const {
    const Vec of_bias = type_.has_bias() ? bias_multiplier(j, grids.unit.bias) : splat(1);
    const Vec wanted = ratio(finest_scale(j, grids.unit.bias * of_bias), grids.unit.scale);
    const Vec size = integer_at_least(abs(wanted), type_.top_multiplier);
    const Vec of_scale = select(wanted < 0, type_.has_bias() ? Vec{} : -size, size);
    Grid& multipliers = grids.multipliers[j];
    multipliers = {select(lanes, of_scale, multipliers.scale),
                   select(lanes, of_bias, multipliers.bias)};
  }

  const Type& type_;
  const Levels levels_;
  const size_t groups_;
  const Grid* old_;
  const Summary* summaries_;
};

}  // namespace
}  // namespace lorafuse::kernel::ggml
