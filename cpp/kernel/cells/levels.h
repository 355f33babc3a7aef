// The sets of levels that unpacked codes stand for. Beyond what ../levels.h asks for, each has
// `decode` and `encode`.
#pragma once

#include "../levels.h"

namespace lorafuse::kernel::cells {
namespace {

struct Integers : EvenLevels {
  static Vec decode(Words code) { return to_floats(code); }
  static Words encode(Vec level) { return to_words(level); }
};

// As PyTorch has it, with NaN in the place of 480.
struct Float8 : E4M3 {
  static Vec decode(Words code) {
    return select((code & 0x7f) == 0x7f, splat(__builtin_nanf("")), E4M3::decode(code));
  }
};

// Sixteen floats, of which each lane picks one.
struct Lookup {
  Vec operator[](Words index) const {
#if defined(__AVX512F__)
    return _mm512_maskz_permutexvar_ps(0xffff, __m512i(index), load<Vec>(values));
#elif defined(__AVX2__)
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load<Vec>(values), __m256i(index)),
                            _mm256_permutevar8x32_ps(load<Vec>(values + 8), __m256i(index)),
                            Vec(index << 28));
#else
    return Vec{values[index[0] & 15], values[index[1] & 15], values[index[2] & 15],
               values[index[3] & 15]};
#endif
  }

  float values[16];
};

// Any sixteen levels, in any order. Some may be equal.
class Table {
 public:
  explicit Table(const float* table) {
    for (size_t code = 0; code < 16; ++code) {
      size_t rank = 0;
      for (size_t other = 0; other < 16; ++other) {
        rank += table[other] < table[code] || (table[other] == table[code] && other > code);
      }
      by_code_.values[code] = sorted_.values[rank] = table[code];
      codes_.values[rank] = static_cast<float>(code);
    }
    for (size_t rank = 0; rank < 16; ++rank) {
      // The highest level has nothing above it, and so stays whatever its nudge.
      const float above = next_.values[rank] = sorted_.values[rank < 15 ? rank + 1 : 15];
      const float gap = above - sorted_.values[rank < 15 ? rank : 14];
      densities_.values[rank] = gap > 0 ? 1 / gap : 1;
    }
    lowest = sorted_.values[0];
    highest = sorted_.values[15];
  }

  Vec decode(Words code) const { return by_code_[code]; }
  Words encode(Vec level) const { return to_words(codes_[rank_below(level)]); }

  Vec density(Vec position) const { return densities_[rank_below(position)]; }

  Vec nearest(Vec position, Vec nudge, float unit) const {
    const Words rank = rank_below(position);
    const Vec below = sorted_[rank];
    const Vec share = fma(position - below, densities_[rank], nudge * unit);
    return select(share > 0.5f, next_[rank], below);
  }

  float lowest, highest;

 private:
  // The rank of the last level that is at most the position.
  Words rank_below(Vec position) const {
    Words rank{};
#pragma GCC unroll 4
    for (uint32_t step = 8; step > 0; step /= 2) {
      rank = sorted_[rank + step] <= position ? rank + step : rank;
    }
    return rank;
  }

  Lookup by_code_{}, sorted_{}, next_{}, densities_{}, codes_{};
};

// Calls `body` with the cells' levels.
template <typename Body>
inline void with_levels(const Cells& cells, Body body) {
  switch (cells.levels) {
    case LevelSet::Integers:
      return body(Integers{{cells.lowest, cells.highest}});
    case LevelSet::E4M3:
      return body(Float8{});
    case LevelSet::E2M1:
      return body(E2M1{});
    case LevelSet::Table:
      return body(Table(cells.table));
  }
}

}  // namespace
}  // namespace lorafuse::kernel::cells
