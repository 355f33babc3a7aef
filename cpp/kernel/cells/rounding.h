// Puts values through the shared rounding, onto grids that have been chosen already.
//
// Each value is first divided by its own scale, so values of different cells can be rounded as one
// group. A chunk makes sixteen groups, of every sixteenth value, whatever the vector width.
#pragma once

#include "../rounding.h"
#include "grid.h"

namespace lorafuse::kernel {
namespace {

constexpr size_t kGroups = 16, kGroupSize = kChunk / kGroups;

// Where the vector that begins with a chunk's value `at` is kept, so that each group is contiguous.
constexpr size_t slot(size_t at) { return at % kGroups / kLanes * kGroupSize + at / kGroups; }

inline Draws draws_of(const Change& change, uint64_t first) {
  Words number;
  for (size_t lane = 0; lane < kLanes; ++lane) {
    number[lane] = static_cast<uint32_t>(lane);
  }
  const uint64_t place = change.first + first;
  number += static_cast<uint32_t>(place);
  const Words first_key =
      mix(mix(number ^ static_cast<uint32_t>(change.seed)) + static_cast<uint32_t>(place >> 32));
  const Words second_key = mix(first_key ^ static_cast<uint32_t>(change.seed >> 32));
  return {first_key, second_key, mix(first_key + second_key)};
}

template <typename Levels>
[[gnu::noinline, gnu::flatten]] Measure round_chunk(const Change& change, Range values,
                                                    const ChunkGrid& grid, const Levels& levels,
                                                    uint8_t* all_codes) {
  const float *weights = change.weights + values.first, *targets = change.targets + values.first;
  const size_t size = (values.count + kGroups - 1) / kGroups;
  Vec old[kChunk / kLanes], update[kChunk / kLanes], rounded[kChunk / kLanes];
  Vec energies[kGroups / kLanes] = {}, scale_squares[kGroups / kLanes] = {};
  const auto divide = [&](size_t at, size_t count) {
    const Vec weight = load<Vec>(weights + at, count), scale = grid.scale(at);
    const Vec added = load<Vec>(targets + at, count) - weight;
    const Vec inverse = select(abs(scale) > 1e-37f, 1 / scale, Vec{});
    // One step of Newton's method puts a weight that was decoded exactly on its level again.
    const Vec rough = weight * inverse;
    old[slot(at)] = fma(fma(-rough, scale, weight), inverse, rough) + grid.zero(at);
    update[slot(at)] = added * inverse;
    const size_t part = at % kGroups / kLanes;
    energies[part] = fma(added, added, energies[part]);
    scale_squares[part] = fma(scale, scale, scale_squares[part]);
  };
  for_each_vector(values.count, divide);
  for (size_t at = (values.count + kLanes - 1) / kLanes * kLanes; at < size * kGroups;
       at += kLanes) {
    old[slot(at)] = grid.zero(at);
    update[slot(at)] = Vec{};
  }

  for (size_t lane = 0; lane < kGroups; lane += kLanes) {
    Vec heights[kGroupSize];
    const Draws draws = draws_of(change, values.first + lane);
    const Group group{size, {splat(1)}, old + slot(lane), update + slot(lane), heights, -1, draws};
    Summary summary = summarize(group);
    // A cell with a tiny scale may move by many levels, but that scatters no other cell's values.
    summary.residual =
        lesser(energies[lane / kLanes] / scale_squares[lane / kLanes], summary.residual);
    const Placed placed = place(group, group.grid, levels, rounded + slot(lane));
    // A weight that was dense is rounded to the nearest, with nothing made up.
    const Placed plain{placed.unit, placed.per_unit, placed.wanted, placed.positions, Vec{}};
    choose_levels(group, summary, change.is_on_grid ? placed : plain, levels, change.is_on_grid);
  }

  Measure measure;
  uint8_t* codes = all_codes + values.first;
  for_each_vector(values.count, [&](size_t at, size_t count) {
    const Vec level = rounded[slot(at)], weight = load<Vec>(weights + at, count);
    measure.add(weight, load<Vec>(targets + at, count) - weight,
                (level - grid.zero(at)) * grid.scale(at));
    // Zero may have two codes.
    const Words code = load_codes(codes + at, count);
    store_codes(codes + at, levels.decode(code) == level ? code : levels.encode(level), count);
  });
  return measure;
}

Totals round_cells(const Cells& cells, const Change& change, uint8_t* codes) {
  Totals totals{0, 0, 0, true};
  cells::with_levels(cells, [&](const auto& levels) {
    Measure sum;
    for_each_chunk(cells, [&](Range values, const ChunkGrid& grid) {
      const Measure measure = round_chunk(change, values, grid, levels, codes);
      sum = {sum.kept + measure.kept, sum.update + measure.update, sum.error + measure.error,
             sum.poison + measure.poison};
    });
    sum.finish(totals);
  });
  return totals;
}

}  // namespace
}  // namespace lorafuse::kernel
