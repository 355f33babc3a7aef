// Rounds a block of a ggml type. Its groups share a scale, so all of their grids are chosen before
// any group goes through the shared rounding.
#pragma once

#include "../grids.h"
#include "../rounding.h"
#include "../tile.h"
#include "grids.h"

namespace lorafuse::kernel::ggml {
namespace {

template <typename Levels>
inline Levels on_grid(Levels levels, const Grid&) {
  return levels;
}

inline UnevenLevels on_grid(UnevenLevels, const Grid& grid) { return {grid.scale == 0}; }

// One block of the result. Its old levels and its update are in the workspace, from `first` on.
class Rounding {
 public:
  Rounding(const Tile& tile, bool keeps_type, size_t first, size_t number, int anchor)
      : tile_(tile),
        type_(kTypes[tile.to.variant]),
        keeps_type_(keeps_type),
        anchor_(keeps_type ? anchor : -1),
        first_(first),
        start_(number * type_.bytes),
        groups_(tile.to.group / type_.group) {
    if (keeps_type) {
      read_grids(type_, {tile.input[0], start_}, groups_, grids_);
      read_codes(type_, {tile.input[0], start_}, tile.to.group, tile.work.levels);
    }
    for (size_t j = 0; j < groups_; ++j) {
      if (!keeps_type) {
        grids_.unit = grids_.multipliers[j] = {splat(1)};
      }
      old_[j] = keeps_type ? grids_.of(j) : grids_.unit;
      summaries_[j] = summarize(group(j));
    }
  }

  template <typename Levels>
  void choose_grids(Levels levels) {
    const Fit<Levels> fit(type_, levels, groups_, old_, summaries_);
    keeps_type_ ? fit.follow(grids_, anchor_, tile_.work.values) : fit.lay_out(grids_, ~Ints{});
  }

  void choose_grids(E2M1 levels) {
    const Grid moved =
        move_scale<PowerScale>(tile_.from, tile_.to, group(0), summaries_[0], levels);
    const Ints stays = keeps_type_ ? summaries_[0].energy == 0 : Ints{};
    grids_.unit.scale = select(stays, old_[0].scale, moved.scale);
    grids_.multipliers[0].scale = splat(1);
  }

  template <typename Levels>
  void write(Levels levels, Draws& draws, Measure& measure) const {
    const Bytes bytes{tile_.output[0], start_};
    write_grids(type_, bytes, groups_, grids_);
    for (size_t j = 0; j < groups_; ++j, draws.skip(type_.group)) {
      const Grid grid = grids_.of(j);
      const Ints stays = keeps_type_ ? is_untouched(old_[j], grid, summaries_[j]) : Ints{};
      round_to_grid(tile_.from, tile_.to, group(j, draws), summaries_[j], grid,
                    on_grid(levels, grid), stays, tile_.work.spare, measure);
      write_codes(type_, bytes, j, tile_.work.spare);
    }
  }

 private:
  Group group(size_t j, Draws draws = Draws()) const {
    const size_t at = first_ + j * type_.group;
    Workspace& work = tile_.work;
    const int size = static_cast<int>(type_.group), place = anchor_ - static_cast<int>(at);
    const int anchor = place >= 0 && place < size ? place : -1;
    return {type_.group, old_[j], work.levels + at, work.update + at, work.values + at,
            anchor,      draws};
  }

  const Tile& tile_;
  const Type& type_;
  const bool keeps_type_;
  const int anchor_;
  const size_t first_, start_, groups_;
  Grids grids_;
  Grid old_[kMostGroups];
  Summary summaries_[kMostGroups];
};

// Updates, rounds and packs the source's block number `index`. Widening it to Q8_0 can make
// several.
inline void fuse_group(Codec, const Tile& tile, size_t index, int anchor, Draws draws,
                       Measure& measure) {
  const Format &from = tile.from, &to = tile.to;
  const bool keeps_type = from.coding == to.coding && from.variant == to.variant;
  tile.add_terms(index);
  if (!keeps_type || tile.has_gain()) {
    tile.apply_terms(index, tile.unpack(index));
  }
  for (size_t first = 0; first < from.group; first += to.group) {
    Rounding block(tile, keeps_type, first, (index * from.group + first) / to.group, anchor);
    with_levels(kTypes[to.variant], [&](auto levels) {
      block.choose_grids(levels);
      block.write(levels, draws, measure);
    });
  }
}

}  // namespace
}  // namespace lorafuse::kernel::ggml
