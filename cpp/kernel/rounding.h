// Rounds an updated row to affine codes so that the update survives. docs/quantization.md has the
// method, and what it was measured against.
//
// A base weight sits exactly on its grid, so the nearest code to a slightly changed weight is the
// old one. Rounding at random, up with a chance equal to the distance, is right on average.
#pragma once

#include "codes.h"

namespace lorafuse::kernel {
namespace {

// An update of this many steps (rms) dithers itself, so nearest is unbiased at half the noise.
constexpr float kSelfDither = 0.4f;
// Narrowing already scatters values between codes; this only hides the old grid's regularity.
constexpr float kNarrowDither = 0.25f;
// Groups are reduced in this many lanes, so the order of additions is the same everywhere.
constexpr int kSumLanes = 16;

// Both give `b` if `a` is NaN, which keeps the conversions to int defined.
inline float lesser(float a, float b) { return a < b ? a : b; }
inline float greater(float a, float b) { return a > b ? a : b; }
inline float clamp(float x, float low, float high) { return lesser(greater(x, low), high); }
inline float plus(float a, float b) { return a + b; }

// The pragmas keep the loops as loops, which is the form that the compiler vectorises.
template <int N, auto Combine, typename Term>
inline float reduce(Term term) {
  float lanes[kSumLanes];
#pragma GCC unroll 1
  for (int k = 0; k < kSumLanes; ++k) {
    float value = term(k);
#pragma GCC unroll 8
    for (int j = kSumLanes; j < N; j += kSumLanes) {
      value = Combine(value, term(j + k));
    }
    lanes[k] = value;
  }
#pragma GCC unroll 1
  for (int k = 0; k < 8; ++k) {
    lanes[k] = Combine(lanes[k], lanes[k + 8]);
  }
#pragma GCC unroll 1
  for (int k = 0; k < 4; ++k) {
    lanes[k] = Combine(lanes[k], lanes[k + 4]);
  }
  return Combine(Combine(lanes[0], lanes[2]), Combine(lanes[1], lanes[3]));
}

inline uint32_t mix(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x21f0aaadu;
  x = (x ^ (x >> 15)) * 0x735a2d97u;
  return x ^ (x >> 15);
}

// What a row's draws depend on.
struct Key {
  uint32_t offset, mask;
};

// Uniform in (-0.5, 0.5). The key enters twice, so no row's draws are a shifted copy of another's.
inline float draw(Key key, uint32_t column) {
  const uint32_t bits = mix(mix(column + key.offset) ^ key.mask);
  return (static_cast<float>(static_cast<int32_t>(bits >> 9)) + 0.5f) * 0x1p-23f - 0.5f;
}

template <Float Type>
inline float nearest(float value) {
  uint8_t unused[sizeof(Vec)];
  return store_as<Type>(unused, 0, splat(value), kLanes)[0];
}

struct Group {
  uint8_t* __restrict codes;
  float& scale;
  float& bias;
  const float* __restrict update;
  uint32_t first_column;
  int anchor;  // the position whose update the bias is to carry, or -1
};

// Turns a group of N codes of `old_bits` into codes of `bits`, with the update added.
template <int N, Float Type>
inline void round_group(const Group& group, int old_bits, int bits, Key key) {
  constexpr float epsilon = Type == Float::F32 ? 0x1p-23f : Type == Float::F16 ? 0x1p-10f : 0x1p-7f;
  uint8_t* __restrict codes = group.codes;
  const float* __restrict update = group.update;
  const float old_scale = group.scale, old_bias = group.bias;
  const float top = static_cast<float>((1 << bits) - 1);
  const float energy = reduce<N, plus>([&](int j) { return update[j] * update[j]; });
  if (energy == 0 && bits == old_bits) {
    return;
  }

  // Heights are measured from the old bias, so that a large bias costs no precision.
  float code[N], height[N];
  for (int j = 0; j < N; ++j) {
    code[j] = static_cast<float>(codes[j]);
    height[j] = code[j] * old_scale + update[j];
  }
  const float low = reduce<N, lesser>([&](int j) { return height[j]; });
  const float high = reduce<N, greater>([&](int j) { return height[j]; });
  const float even_step = (high - low) / top;

  // The part of the update that is linear in the codes, as a row's gain is, moves the grid itself.
  const float mean_code = reduce<N, plus>([&](int j) { return code[j]; }) / N;
  for (int j = 0; j < N; ++j) {
    code[j] -= mean_code;
  }
  const float mean = reduce<N, plus>([&](int j) { return update[j]; }) / N;
  const float spread = reduce<N, plus>([&](int j) { return code[j] * code[j]; });
  const float moment = reduce<N, plus>([&](int j) { return code[j] * update[j]; });
  const float slope = spread > 0 ? moment / spread : 0;
  const float residual = (energy - slope * moment) / N - mean * mean;
  const float fitted = nearest<Type>(old_scale + slope);
  float bias = nearest<Type>(old_bias + mean - (fitted - old_scale) * mean_code);
  const int anchor = bits == old_bits ? group.anchor : -1;
  if (anchor >= 0) {
    // The bias carries this column's update, in steps far finer than a code's.
    const float exact = old_bias + update[anchor] - (fitted - old_scale) * codes[anchor];
    const float binade =
        __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, exact) & 0x7f800000);
    bias = nearest<Type>(exact + binade * epsilon * draw(key, group.first_column + anchor));
  }
  // A power of two divides exactly, so a wider grid holds every old value.
  float scale =
      nearest<Type>(fitted / static_cast<float>(1 << (bits > old_bits ? bits - old_bits : 0)));

  // The grid stays unless a value is more than a step past its ends, or it has become too coarse.
  const float first = bias - old_bias, last = first + top * scale;
  const float overshoot = greater(lesser(first, last) - low, high - greater(first, last));
  const float slack =
      epsilon * greater(__builtin_fabsf(old_bias + low), __builtin_fabsf(old_bias + high));
  const bool fits =
      overshoot <= even_step + slack && __builtin_fabsf(scale) <= even_step * (1 + 2 / top) + slack;
  if (bits < old_bits || !fits) {
    scale = nearest<Type>(even_step);
    // A new grid moves by up to half a step, so that the anchor lies on it.
    const float place = anchor >= 0 ? clamp((height[anchor] - low) / scale, 0, top) : 0;
    const float past = place - static_cast<float>(static_cast<int>(place + 0.5f));
    bias = nearest<Type>(old_bias + low + past * scale);
  }
  group.scale = scale;
  group.bias = bias;

  // What the end codes clip is made up by the others, in proportion to their own updates.
  const float per_step = __builtin_fabsf(scale) > 1e-30f ? 1 / scale : 0;
  const float shift = old_bias - bias;
  float position[N], clipped[N], movable[N];
  for (int j = 0; j < N; ++j) {
    const float wanted = (height[j] + shift) * per_step;
    position[j] = clamp(wanted, 0, top);
    clipped[j] = wanted - position[j];
    movable[j] = clipped[j] == 0 ? update[j] : 0;
  }
  const float lost = reduce<N, plus>([&](int j) { return clipped[j] * update[j]; }) * scale;
  const float room = reduce<N, plus>([&](int j) { return movable[j] * movable[j]; });
  const float boost = room > 0 ? clamp(lost / room, -1, 1) * per_step : 0;

  const float width = bits < old_bits ? kNarrowDither : 1;
  const float enough = kSelfDither * width * scale;
  const float dither = residual < enough * enough ? width : 0;
  const uint32_t first_column = group.first_column;
  for (int j = 0; j < N; ++j) {
    const int below = static_cast<int>(position[j]);
    const float fraction = position[j] - static_cast<float>(below);
    const float nudge = boost * movable[j] + dither * draw(key, first_column + j);
    codes[j] = static_cast<uint8_t>(below + ((fraction > 0) & (fraction + nudge > 0.5f)));
  }
  if (anchor >= 0) {
    codes[anchor] = static_cast<uint8_t>(position[anchor] + 0.5f);
  }
}

// Rounds a row in place. If the block is not affine, `row` is set to zeros and `update` must be the
// whole of the new values.
template <Float Type>
void round_row(const Block& block, size_t index, const Unpacked& row, const float* update) {
  const size_t cols = block.cols, size = block.to.group;
  const bool has_grid = block.from.coding == Coding::Affine;
  if (!has_grid) {
    __builtin_memset(row.codes, 0, cols);
    __builtin_memset(row.scales, 0, cols / size * sizeof(float));
    __builtin_memset(row.biases, 0, cols / size * sizeof(float));
  }
  // With the old codes in the key, fusing one adapter a second time does not repeat its draws.
  uint32_t fingerprint = 0;
  for (uint32_t j = 0; j < cols; ++j) {
    fingerprint += row.codes[j] * (2 * j + 1);
  }
  const uint32_t number = static_cast<uint32_t>(block.first_row + index);
  const Key key{mix(mix(number) ^ static_cast<uint32_t>(block.seed)),
                mix(mix(number ^ static_cast<uint32_t>(block.seed >> 32)) + fingerprint)};

  const int bits = static_cast<int>(block.to.bits);
  const int old_bits = has_grid ? static_cast<int>(block.from.bits) : 32;
  for (size_t g = 0; g < cols / size; ++g) {
    const size_t at = g * size;
    const Group group{row.codes + at,
                      row.scales[g],
                      row.biases[g],
                      update + at,
                      static_cast<uint32_t>(at),
                      block.anchors ? block.anchors[g] : -1};
    if (size == 32) {
      round_group<32, Type>(group, old_bits, bits, key);
    } else if (size == 64) {
      round_group<64, Type>(group, old_bits, bits, key);
    } else {
      round_group<128, Type>(group, old_bits, bits, key);
    }
  }
}

}  // namespace
}  // namespace lorafuse::kernel
