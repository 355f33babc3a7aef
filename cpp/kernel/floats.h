// The float types that values, scales and biases are stored in.
#pragma once

#include "simd.h"

namespace lorafuse::kernel {
namespace {

// A bfloat16 is the upper half of an f32. `upper_halves` does not round.
#if defined(__AVX512F__)
inline Vec from_bf16(Halves h) {
  const Words order = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
  return Vec(_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, __m512i(order),
                                            _mm512_castsi256_si512(__m256i(h))));
}
inline Halves upper_halves(Vec v) {
  const Halves order{1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
  const __m512i halves =
      _mm512_permutexvar_epi16(_mm512_castsi256_si512(__m256i(order)), __m512i(v));
  return load<Halves, 2>(&halves);
}
#elif defined(__aarch64__)
inline Vec from_bf16(Halves h) { return Vec(vshll_n_u16(uint16x4_t(h), 16)); }
inline Halves upper_halves(Vec v) { return Halves(vshrn_n_u32(uint32x4_t(v), 16)); }
#else
inline Vec from_bf16(Halves h) { return Vec(widen(h) << 16); }
inline Halves upper_halves(Vec v) { return narrow(Words(v) >> 16); }
#endif

constexpr size_t size_of(Float type) { return type == Float::F32 ? 4 : 2; }

template <Float Type>
inline Vec load_as(const uint8_t* row, size_t at, size_t count) {
  if constexpr (Type == Float::F32) {
    return load<Vec>(row + at * 4, count);
  } else {
    const Halves halves = load<Halves, 2>(row + at * 2, count);
    return Type == Float::F16 ? from_f16(halves) : from_bf16(halves);
  }
}

template <bool KeepsNan = true>
inline Vec nearest_bf16(Vec value) {
  const Words bits = Words(value);
  const Words nearest = (bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000;
  // The carry could turn a NaN into a number.
  return !KeepsNan ? Vec(nearest) : value == value ? Vec(nearest) : splat(__builtin_nanf(""));
}

// Rounds to the nearest value of the type, ties to even, stores it and returns it. Without
// `KeepsNan` it is faster, but may turn a NaN into a number.
template <Float Type, bool KeepsNan = true>
inline Vec store_as(uint8_t* row, size_t at, Vec value, size_t count) {
  if constexpr (Type == Float::F32) {
    store(row + at * 4, value, count);
    return value;
  } else if constexpr (Type == Float::F16) {
    const Halves halves = to_f16(value);
    store<2>(row + at * 2, halves, count);
    return from_f16(halves);
  } else {
    const Vec rounded = nearest_bf16<KeepsNan>(value);
    store<2>(row + at * 2, upper_halves(rounded), count);
    return rounded;
  }
}

template <Float Type>
struct Tag {
  static constexpr Float type = Type;
};

// Calls `body` with the type as a compile-time constant.
template <typename Body>
inline void with_type(Float type, Body body) {
  switch (type) {
    case Float::F32:
      return body(Tag<Float::F32>{});
    case Float::F16:
      return body(Tag<Float::F16>{});
    case Float::BF16:
      return body(Tag<Float::BF16>{});
  }
}

// `values` has room for whole vectors.
inline void decode_floats(Float type, const uint8_t* stored, size_t length, float* values) {
  with_type(type, [&](auto tag) {
    for_each_vector(length, [&](size_t at, size_t count) {
      store(values + at, load_as<decltype(tag)::type>(stored, at, count));
    });
  });
}

// The bits of the type's nearest value, in the low end of each word.
inline Words to_bits(Float type, Vec value) {
  return type == Float::F32   ? Words(value)
         : type == Float::F16 ? widen(to_f16(value))
                              : Words(nearest_bf16(value)) >> 16;
}

inline Vec from_bits(Float type, Words bits) {
  return type == Float::F32   ? Vec(bits)
         : type == Float::F16 ? from_f16(narrow(bits))
                              : Vec(bits << 16);
}

inline Vec nearest(Float type, Vec value) {
  return type == Float::F32   ? value
         : type == Float::F16 ? from_f16(to_f16(value))
                              : nearest_bf16(value);
}

// The spacing of the type's values between 1 and 2.
constexpr float epsilon(Float type) {
  return type == Float::F32 ? 0x1p-23f : type == Float::F16 ? 0x1p-10f : 0x1p-7f;
}

}  // namespace
}  // namespace lorafuse::kernel
