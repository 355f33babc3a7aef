// The sets of levels that ggml's codes stand for. Beyond what ../levels.h asks for, each has
// `decode`, `encode`, and `widest_gap`, which is the gap at its ends.
#pragma once

#include "../levels.h"
#include "types.h"

namespace lorafuse::kernel::ggml {
namespace {

struct IntegerLevels : EvenLevels {
  static constexpr float widest_gap = 1;

  Vec decode(Words code) const { return to_floats(code) - zero; }
  Words encode(Vec level) const { return to_words(level + zero); }

  float zero;
};

// The sixteen levels of IQ4_NL and IQ4_XS, which lie closer together near zero:
// -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89 and 113.
struct UnevenLevels {
  static constexpr float lowest = -127, highest = 113, widest_gap = 24;

  // Each constant holds four levels, the first in its top byte.
  static Vec decode(Words code) {
    const Ints is_odd = (code & 4) != 0;
    const Words low = is_odd ? Words{} + 0xcfddeaf6 : Words{} + 0x8198adbf;
    const Words high = is_odd ? Words{} + 0x35455971 : Words{} + 0x010d1926;
    return to_floats(Words(Ints(((code & 8) != 0 ? high : low) << ((code & 3) << 3)) >> 24));
  }

  // This curve rises, and is within 0.3 of each level's code. So between two levels it gives the
  // code of one of them.
  static Words encode(Vec position) {
    return to_words(
        fma(position, fma(abs(position), splat(-0.00022f), splat(0.088f)), splat(8.4f)));
  }

  static Vec density(Vec position) {
    const Neighbors around = neighbors(position);
    return 1 / (around.above - around.below);
  }

  Vec nearest(Vec position, Vec nudge, float unit) const {
    const auto [below, above] = neighbors(position);
    const Ints is_up = position - below > fma(nudge, splat(-unit), splat(0.5f)) * (above - below);
    return select(is_empty, Vec{}, select(is_up, above, below));
  }

  // The lanes whose grid has no scale, and so only the level 0.
  Ints is_empty{};

 private:
  struct Neighbors {
    Vec below, above;
  };

  static Neighbors neighbors(Vec position) {
    const Words code = encode(position);
    const Vec one = decode(code);
    const Vec other = decode(((position < one) | (code == 15)) ? code - 1 : code + 1);
    return {lesser(one, other), greater(one, other)};
  }
};

// Calls `body` with the type's levels.
template <typename Body>
inline void with_levels(const Type& type, Body body) {
  switch (type.spacing) {
    case Spacing::Even: {
      const float zero = static_cast<float>(type.codes.zero);
      const int top_code = (1 << (type.codes.low.bits + type.codes.high.bits)) - 1;
      // llama.cpp's dot products rely on Q8_0 having no code of -128.
      const float lowest = zero == 128 ? -127 : 0 - zero;
      return body(IntegerLevels{{lowest, static_cast<float>(top_code) - zero}, zero});
    }
    case Spacing::Uneven:
      return body(UnevenLevels{});
    case Spacing::SmallFloat:
      return body(E2M1{});
  }
}

}  // namespace
}  // namespace lorafuse::kernel::ggml
