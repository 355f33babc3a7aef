// The sets of levels that codes stand for. A stored value is `level * scale + bias`.
//
// A set has these members, where a `position` lies between its ends:
//   lowest, highest                  Its ends.
//   density(position)                One over the gap between the levels on either side of it.
//   nearest(position, nudge, unit)   The level nearest to it once it has moved by `nudge * unit`
//                                    such gaps. That is under a half, so the result is one of
//                                    those two levels, and a position that is a level stays.
#pragma once

#include "simd.h"

namespace lorafuse::kernel {
namespace {

// The largest nudge. Added to any 8-bit code, it still gives less than a half in f32.
constexpr float kLargestNudge = 0.5f - 0x1p-15f;

// Consecutive integers.
struct EvenLevels {
  float lowest, highest;

  static Vec density(Vec) { return splat(1); }
  static Vec nearest(Vec position, Vec nudge, float unit) {
    return nearest_integer(fma(nudge, splat(unit), position));
  }
};

// The values of a small float that has a sign, subnormal values and no infinity.
template <int ExponentBits, int FractionBits, int Highest>
struct FloatLevels {
  static constexpr size_t bits = 1 + ExponentBits + FractionBits;
  static constexpr float lowest = -Highest, highest = Highest;

  static Vec gap(Vec position) {
    return greater(binade(position), splat(kLeastNormal)) * (1.0f / (1 << FractionBits));
  }

  // Negating the exponent inverts a power of two.
  static Vec density(Vec position) { return Vec((254u << 23) - Words(gap(position))); }

  static Vec nearest(Vec position, Vec nudge, float unit) {
    return nearest_integer(fma(nudge, splat(unit), position * density(position))) * gap(position);
  }

  // A subnormal code is first read as if it had a leading one. Nothing here is subnormal in f32,
  // where that would be slow.
  static Vec decode(Words code) {
    const Vec normal = Vec(((code & (kSign - 1)) << (23 - FractionBits)) + kExponentOffset);
    const Vec size = lesser(normal, fma(normal, splat(2), splat(-kLeastNormal)));
    return Vec(Words(size) | (code & kSign) << (32 - bits));
  }

  static Words encode(Vec level) {
    const Vec normal = greater(abs(level), fma(abs(level), splat(0.5f), splat(kLeastNormal / 2)));
    return (Words(normal) - kExponentOffset) >> (23 - FractionBits) |
           (Words(level) >> (32 - bits) & kSign);
  }

 private:
  static constexpr int kBias = (1 << (ExponentBits - 1)) - 1;
  static constexpr float kLeastNormal = 2.0f / (1 << kBias);
  static constexpr uint32_t kExponentOffset = (127 - kBias) << 23, kSign = 1 << (bits - 1);
};

using E2M1 = FloatLevels<2, 1, 6>;
using E4M3 = FloatLevels<4, 3, 448>;

}  // namespace
}  // namespace lorafuse::kernel
