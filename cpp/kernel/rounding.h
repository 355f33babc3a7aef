// Rounds an updated group to a codec's levels so that the update survives. docs/quantization.md
// describes the method.
//
// A base weight sits exactly on its grid, so the nearest level to a slightly changed weight is the
// old one. Rounding at random, up with a chance equal to the distance, is right on average.
#pragma once

#include "group.h"
#include "levels.h"
#include "measure.h"

namespace lorafuse::kernel {
namespace {

// An update of this many gaps (root mean square) scatters the values by itself. Rounding to the
// nearest is then unbiased, and has half the noise.
constexpr float kSelfDither = 0.4f;

// The range of the random nudges, in gaps. The values of a dense weight lie on no grid, and need
// none. Narrowing scatters the values too, and only the old grid's regularity has to be hidden.
inline float dither_width(const Format& from, const Format& to) {
  return from.coding == Coding::Dense ? 0 : to.bits < from.bits ? 0.25f : 1;
}

// A group's wanted values, in units of its new scale.
struct Placed {
  Vec unit, per_unit;
  const Vec* wanted;
  Vec* positions;  // the same, clipped to the ends of the levels
  // What the ends clip is made up by the other values. Each moves by its own update times this.
  Vec boost;
};

// Places the group on a grid. It overwrites the group's heights.
template <typename Levels>
inline Placed place(const Group& group, const Grid& grid, Levels levels, Vec* positions) {
  // A grid with no scale has only the level 0.
  const Ints has_scale = abs(grid.scale) > 1e-24f;
  const Vec unit = select(has_scale, grid.scale, splat(1)), per_unit = 1 / unit;
  const Vec lowest = select(has_scale, splat(levels.lowest), Vec{});
  const Vec highest = select(has_scale, splat(levels.highest), Vec{});
  const Vec offset = (group.grid.bias - grid.bias) * per_unit, *update = group.update;
  const size_t size = group.size;
  Vec lost{}, room{}, *wanted = group.heights;
#pragma GCC unroll 4
  for (size_t i = 0; i < size; ++i) {
    const Vec change = update[i], exact = fma(wanted[i], per_unit, offset);
    const Vec position = clamp(exact, lowest, highest);
    wanted[i] = exact;
    positions[i] = position;
    lost = fma(exact - position, change, lost);
    room = fma(select(exact == position, change, Vec{}), change, room);
  }
  const Vec boost = clamp(lost * unit / room, splat(-1), splat(1)) * per_unit;
  return {unit, per_unit, wanted, positions, select(room > 0, boost, Vec{})};
}

// With E the rounding errors and D the update.
struct Errors {
  Vec along;    // <E, D>
  Vec squares;  // <E, E>
};

// Replaces each position with one of its two neighboring levels.
template <typename Levels>
inline Errors choose_levels(const Group& group, const Summary& summary, const Placed& placed,
                            Levels levels, float width) {
  const Vec scatter = summary.residual * placed.per_unit * placed.per_unit;
  const float enough = width > 0 ? kSelfDither * width * kSelfDither * width : -__builtin_inff();
  // Nudges are counted in the units of a draw, which saves scaling each draw.
  const float draw_size = (width > 0 ? width : 1) * Draws::kUnit;
  const Vec boost = placed.boost * (1 / draw_size), limit = splat(kLargestNudge / draw_size);
  const Vec *update = group.update, *wanted = placed.wanted;
  const size_t size = group.size;
  Draws draws = group.draws;
  Vec along{}, squares{}, *positions = placed.positions;
#pragma GCC unroll 4
  for (size_t i = 0; i < size; ++i) {
    const Vec change = update[i], position = positions[i], density = levels.density(position);
    const Vec dither = select(scatter * density * density < enough, draws.next(), Vec{});
    const Vec nudge = clamp_size(fma(change, boost * density, dither), limit);
    const Vec level = levels.nearest(position, nudge, draw_size), error = level - wanted[i];
    positions[i] = level;
    along = fma(error, change, along);
    squares = fma(error, error, squares);
  }
  return {along * placed.unit, squares * placed.unit * placed.unit};
}

// Writes the group's levels on `grid` to `rounded`. The lanes in `stays` keep their old ones.
template <typename Levels>
[[gnu::always_inline]] inline void round_to_grid(const Format& from, const Format& to,
                                                 const Group& group, const Summary& summary,
                                                 const Grid& grid, Levels levels, Ints stays,
                                                 Vec* rounded, Measure& measure) {
  // Codes cannot hold an infinity, so it has to be caught here.
  measure.watch(summary.mean_update + fma(summary.mean_level, group.grid.scale, group.grid.bias));
  measure.watch(greater(summary.high, -summary.low));
  measure.watch(grid.scale + grid.bias);

  const Placed placed = place(group, grid, levels, rounded);
  if (group.anchor >= 0 && to.bits >= from.bits) {
    // The grid has moved a level onto the anchor, or as near as it can. No nudge may undo that.
    placed.positions[group.anchor] = levels.nearest(placed.positions[group.anchor], Vec{}, 1);
  }
  const Errors errors = choose_levels(group, summary, placed, levels, dither_width(from, to));
  if (any(stays)) {
    for (size_t i = 0; i < group.size; ++i) {
      rounded[i] = select(stays, group.levels[i], rounded[i]);
    }
  }
  measure.update += summary.energy;
  measure.kept += select(stays, Vec{}, summary.energy + errors.along);
  measure.error += select(stays, Vec{}, errors.squares);
}

// Writes the group's new levels to `rounded`, and returns their grid.
template <typename Codec>
inline Grid round_group(const Format& from, const Format& to, Group& group, Vec* rounded,
                        Measure& measure) {
  const Summary summary = summarize(group);
  const Grid old = group.grid, moved = Codec::move_grid(from, to, group, summary);
  // Where the update is zero, the bytes stay.
  const bool keeps_format = from.coding == to.coding && from.bits == to.bits;
  const Ints stays = keeps_format ? summary.energy == 0 : Ints{};
  const Grid grid{select(stays, old.scale, moved.scale), select(stays, old.bias, moved.bias)};
  round_to_grid(from, to, group, summary, grid, Codec::levels(to), stays, rounded, measure);
  return grid;
}

}  // namespace
}  // namespace lorafuse::kernel
