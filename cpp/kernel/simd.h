// Vectors of the widest kind that this compilation may use, and the stored float types.
//
// Everything in the kernels has internal linkage and uses no standard-library template. Otherwise
// the linker could pick the AVX-512 copy of a shared function for a processor that lacks it.
#pragma once

#if defined(__AVX2__) || defined(__AVX512F__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "kernel.h"

namespace lorafuse::kernel {
namespace {

#if defined(__AVX512F__)
constexpr size_t kLanes = 16;
#elif defined(__AVX2__)
constexpr size_t kLanes = 8;
#else
constexpr size_t kLanes = 4;
#endif

typedef float Vec __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Words __attribute__((vector_size(kLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef uint16_t Halves __attribute__((vector_size(kLanes * 2)));

// Reads `count` elements of `Size` bytes, at any alignment; the other lanes are zero.
template <typename T, size_t Size = 4>
inline T load(const void* from, size_t count = sizeof(T) / Size) {
  T value{};
  __builtin_memcpy(&value, from, count * Size);
  return value;
}

template <size_t Size = 4, typename T>
inline void store(void* to, T value, size_t count = sizeof(T) / Size) {
  __builtin_memcpy(to, &value, count * Size);
}

inline Vec splat(float value) { return value - Vec{}; }

inline Vec select(Ints mask, Vec yes, Vec no) {
  return Vec((mask & Ints(yes)) | (~mask & Ints(no)));
}

inline double total(Vec v) {
  double sum = 0;
  for (size_t i = 0; i < kLanes; ++i) {
    sum += v[i];
  }
  return sum;
}

// Calls `body(first, count)` for each vector of a row, the last of which may be short.
template <typename Body>
inline void for_each_vector(size_t length, Body body) {
  size_t at = 0;
  for (; at + kLanes <= length; at += kLanes) {
    body(at, kLanes);
  }
  if (at < length) {
    body(at, length - at);
  }
}

// The masked forms avoid an undefined source operand, which g++ 12 warns about.
#if defined(__AVX512F__)
inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Words widen(Halves h) { return Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(h))); }
inline Halves narrow(Words w) { return Halves(_mm512_maskz_cvtepi32_epi16(0xffff, __m512i(w))); }
inline Vec from_f16(Halves h) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(h)); }
inline Halves to_f16(Vec v) { return Halves(_mm512_maskz_cvtps_ph(0xffff, v, 0)); }
#elif defined(__AVX2__)
inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Words widen(Halves h) { return Words(_mm256_cvtepu16_epi32(__m128i(h))); }
inline Halves narrow(Words w) {
  const __m256i v = __m256i(w);
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1)));
}
inline Vec from_f16(Halves h) { return _mm256_cvtph_ps(__m128i(h)); }
inline Halves to_f16(Vec v) { return Halves(_mm256_cvtps_ph(v, 0)); }
#elif defined(__aarch64__)
inline Vec fma(Vec a, Vec b, Vec c) {
  return Vec(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}
inline Words widen(Halves h) { return Words(vmovl_u16(uint16x4_t(h))); }
inline Halves narrow(Words w) { return Halves(vmovn_u32(uint32x4_t(w))); }
inline Vec from_f16(Halves h) { return Vec(vcvt_f32_f16(float16x4_t(h))); }
inline Halves to_f16(Vec v) { return Halves(vcvt_f16_f32(float32x4_t(v))); }
#else
// Slow without the instruction, but it rounds as the other instruction sets do.
inline Vec fma(Vec a, Vec b, Vec c) {
  for (size_t i = 0; i < kLanes; ++i) {
    c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  }
  return c;
}
inline Words widen(Halves h) { return __builtin_convertvector(h, Words); }
inline Halves narrow(Words w) { return __builtin_convertvector(w, Halves); }
typedef _Float16 F16s __attribute__((vector_size(kLanes * 2)));
inline Vec from_f16(Halves h) { return __builtin_convertvector(F16s(h), Vec); }
inline Halves to_f16(Vec v) { return Halves(__builtin_convertvector(v, F16s)); }
#endif

constexpr size_t size_of(Float type) { return type == Float::F32 ? 4 : 2; }

template <Float Type>
inline Vec load_as(const uint8_t* row, size_t at, size_t count) {
  if constexpr (Type == Float::F32) {
    return load<Vec>(row + at * 4, count);
  } else {
    const Halves halves = load<Halves, 2>(row + at * 2, count);
    return Type == Float::F16 ? from_f16(halves) : Vec(widen(halves) << 16);
  }
}

// Rounds to the nearest value of the type, ties to even, stores it and returns it.
template <Float Type>
inline Vec store_as(uint8_t* row, size_t at, Vec value, size_t count) {
  if constexpr (Type == Float::F32) {
    store(row + at * 4, value, count);
    return value;
  } else if constexpr (Type == Float::F16) {
    const Halves halves = to_f16(value);
    store<2>(row + at * 2, halves, count);
    return from_f16(halves);
  } else {
    const Words bits = Words(value);
    const Words nearest = (bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000;
    // The carry could turn a NaN into a number.
    const Vec rounded = value == value ? Vec(nearest) : splat(__builtin_nanf(""));
    store<2>(row + at * 2, narrow(Words(rounded) >> 16), count);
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

// Stores `values`, and replaces them with what was stored.
inline void encode_floats(Float type, float* values, size_t length, uint8_t* stored) {
  with_type(type, [&](auto tag) {
    for_each_vector(length, [&](size_t at, size_t count) {
      const Vec value = load<Vec>(values + at, count);
      store(values + at, store_as<decltype(tag)::type>(stored, at, value, count), count);
    });
  });
}

}  // namespace
}  // namespace lorafuse::kernel
