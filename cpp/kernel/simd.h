// Vectors of the widest kind that this compilation may use.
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

// The same for `values[at]`. NEON multiplies by one lane of a vector at no cost, so there four
// neighbors share a load.
inline Vec splat_from(const float* values, size_t at) {
#if defined(__aarch64__)
  return splat(load<Vec>(values + at / kLanes * kLanes)[at % kLanes]);
#else
  return splat(values[at]);
#endif
}

inline Vec select(Ints mask, Vec yes, Vec no) { return mask ? yes : no; }

inline double total(Vec v, size_t lanes) {
  double sum = 0;
  for (size_t i = 0; i < lanes; ++i) {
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

// `lesser` and `greater` give `b` if `a` is NaN. Between zeros of both signs, the instruction sets
// choose differently. `zip` interleaves the first halves of two vectors, and their second halves.
#if defined(__AVX512F__)
inline Vec lesser(Vec a, Vec b) { return _mm512_maskz_min_ps(0xffff, a, b); }
inline Vec greater(Vec a, Vec b) { return _mm512_maskz_max_ps(0xffff, a, b); }
inline bool any(Ints mask) { return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)); }
inline void zip(Words a, Words b, Words& first, Words& second) {
  const Words order{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  first = Words(_mm512_permutex2var_epi32(__m512i(a), __m512i(order), __m512i(b)));
  second = Words(_mm512_permutex2var_epi32(__m512i(a), __m512i(order + 8), __m512i(b)));
}
#elif defined(__AVX2__)
inline Vec lesser(Vec a, Vec b) { return _mm256_min_ps(a, b); }
inline Vec greater(Vec a, Vec b) { return _mm256_max_ps(a, b); }
inline bool any(Ints mask) { return _mm256_movemask_ps(Vec(mask)); }
inline void zip(Words a, Words b, Words& first, Words& second) {
  const __m256i low = _mm256_unpacklo_epi32(__m256i(a), __m256i(b));
  const __m256i high = _mm256_unpackhi_epi32(__m256i(a), __m256i(b));
  first = Words(_mm256_permute2x128_si256(low, high, 0x20));
  second = Words(_mm256_permute2x128_si256(low, high, 0x31));
}
#elif defined(__aarch64__)
inline Vec lesser(Vec a, Vec b) { return Vec(vminnmq_f32(float32x4_t(a), float32x4_t(b))); }
inline Vec greater(Vec a, Vec b) { return Vec(vmaxnmq_f32(float32x4_t(a), float32x4_t(b))); }
inline bool any(Ints mask) { return vmaxvq_u32(uint32x4_t(mask)); }
inline void zip(Words a, Words b, Words& first, Words& second) {
  first = Words(vzip1q_u32(uint32x4_t(a), uint32x4_t(b)));
  second = Words(vzip2q_u32(uint32x4_t(a), uint32x4_t(b)));
}
#else
inline Vec lesser(Vec a, Vec b) { return a < b ? a : b; }
inline Vec greater(Vec a, Vec b) { return a > b ? a : b; }
inline bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }
inline void zip(Words a, Words b, Words& first, Words& second) {
  first = Words{a[0], b[0], a[1], b[1]};
  second = Words{a[2], b[2], a[3], b[3]};
}
#endif

inline Vec clamp(Vec x, Vec low, Vec high) { return lesser(greater(x, low), high); }
inline Vec abs(Vec x) { return Vec(Words(x) & 0x7fffffff); }
// The greatest power of two that is at most |x|.
inline Vec binade(Vec x) { return Vec(Words(x) & 0x7f800000); }
// Both take the words as signed integers.
inline Vec to_floats(Words w) { return __builtin_convertvector(Ints(w), Vec); }
inline Words to_words(Vec v) { return Words(__builtin_convertvector(v, Ints)); }

// Keeps x between -limit and limit. It must not be NaN.
inline Vec clamp_size(Vec x, Vec limit) {
#if defined(__AVX512F__)
  return _mm512_maskz_range_ps(0xffff, x, limit, 2);
#else
  return clamp(x, -limit, limit);
#endif
}

// Ties go to even, and zero is positive. |x| must be under 2^22.
inline Vec nearest_integer(Vec x) { return (x + 0x1.8p23f) - 0x1.8p23f; }

}  // namespace
}  // namespace lorafuse::kernel
