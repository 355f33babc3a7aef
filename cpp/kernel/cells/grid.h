// Finds the cell of each value, for formats whose scales do not follow the rows in small groups.
// Values lie in the lanes of a vector in their stored order.
#pragma once

#include "../product.h"
#include "levels.h"

namespace lorafuse::kernel {
namespace {

// This many values are worked on at a time, whichever rows they are in.
constexpr size_t kChunk = 1024;

inline Words load_codes(const uint8_t* from, size_t count) {
#if defined(__AVX512F__)
  typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
  return Words(_mm512_maskz_cvtepu8_epi32(0xffff, __m128i(load<Bytes, 1>(from, count))));
#elif defined(__AVX2__)
  // Filling half of a vector through memory would stall the load that follows.
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t, 1>(from, count))));
#else
  typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(load<Bytes, 1>(from, count), Words);
#endif
}

inline void store_codes(uint8_t* to, Words codes, size_t count) {
#if defined(__AVX512F__)
  store<1>(to, _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(codes)), count);
#elif defined(__AVX2__)
  store<1>(to, _mm_packus_epi16(__m128i(narrow(codes)), __m128i{}), count);
#else
  typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
  store<1>(to, __builtin_convertvector(codes, Bytes), count);
#endif
}

// Divides some of the block's values into runs. It calls `shared(at, count, cell)` for a run in one
// cell, and `apart(at, count, cell)` for one whose values are in consecutive cells.
template <typename Shared, typename Apart>
inline void for_each_run(const Cells& cells, Range values, Shared shared, Apart apart) {
  size_t row = values.first / cells.cols, col = values.first % cells.cols;
  for (size_t at = 0; at < values.count; ++row, col = 0) {
    const size_t end = at + up_to(values.count - at, col, cells.cols).count;
    const uint64_t start = cells.row_starts[row];
    if (cells.places) {
      for (; at < end; ++at, ++col) {
        apart(at, 1, (start + cells.places[col]) / cells.width);
      }
    } else if (cells.width == 1) {
      apart(at, end - at, start + col);
    } else {
      size_t cell = (start + col) / cells.width, left = cells.width - (start + col) % cells.width;
      for (; at < end; at += left, left = cells.width) {
        shared(at, up_to(left, at, end).count, cell++);
      }
    }
    at = end;
  }
}

// The scale and the zero point of each value of a chunk, padded with zeros to sixteen values.
struct ChunkGrid {
  ChunkGrid(const Cells& cells, Range values) : has_zeros_(cells.zeros), zero_(cells.zero) {
    spread(cells, values, cells.scales, scales_);
    if (has_zeros_) {
      spread(cells, values, cells.zeros, zeros_);
    }
  }

  Vec scale(size_t at) const { return load<Vec>(scales_ + at); }
  Vec zero(size_t at) const { return has_zeros_ ? load<Vec>(zeros_ + at) : splat(zero_); }

 private:
  static void spread(const Cells& cells, Range values, const float* of_cells, float* out) {
    for_each_run(
        cells, values,
        [&](size_t at, size_t count, size_t cell) {
          // The next run overwrites what this one writes past its end.
          const Vec value = splat(of_cells[cell]);
          for (size_t i = 0; i < count; i += kLanes) {
            store(out + at + i, value);
          }
        },
        [&](size_t at, size_t count, size_t cell) {
          __builtin_memcpy(out + at, of_cells + cell, count * sizeof(float));
        });
    __builtin_memset(out + values.count, 0, 16 * sizeof(float));
  }

  alignas(64) float scales_[kChunk + 16], zeros_[kChunk + 16];
  const bool has_zeros_;
  const float zero_;
};

template <typename Body>
inline void for_each_chunk(const Cells& cells, Body body) {
  const size_t total = cells.rows * cells.cols;
  for (size_t first = 0; first < total; first += kChunk) {
    const Range values = up_to(kChunk, first, total);
    body(values, ChunkGrid(cells, values));
  }
}

[[gnu::flatten]] void decode_cells(const Cells& cells, const uint8_t* codes, float* out) {
  cells::with_levels(cells, [&](const auto& levels) {
    for_each_chunk(cells, [&](Range values, const ChunkGrid& grid) {
      for_each_vector(values.count, [&](size_t at, size_t count) {
        const Vec level = levels.decode(load_codes(codes + values.first + at, count));
        store(out + values.first + at, (level - grid.zero(at)) * grid.scale(at), count);
      });
    });
  });
}

// Gives the greatest lane of `one` in the first lane, and that of `other` in the last.
inline Vec greatest_of_each(Vec one, Vec other) {
#pragma GCC unroll 4
  for (size_t lanes = kLanes; lanes > 1; lanes /= 2) {
    Words first, second;
    zip(Words(one), Words(other), first, second);
    one = other = greater(Vec(first), Vec(second));
  }
  return one;
}

// The zeros that pad a short vector are in every range already.
[[gnu::flatten]] void widen_ranges(const Cells& cells, const float* values, float* lows,
                                   float* highs) {
  for_each_run(
      cells, {0, cells.rows * cells.cols},
      [&](size_t first, size_t length, size_t cell) {
        Vec low = splat(lows[cell]), high = splat(highs[cell]);
        for_each_vector(length, [&](size_t at, size_t count) {
          const Vec value = load<Vec>(values + first + at, count);
          low = lesser(value, low);
          high = greater(value, high);
        });
        const Vec ends = greatest_of_each(-low, high);
        lows[cell] = -ends[0];
        highs[cell] = ends[kLanes - 1];
      },
      [&](size_t first, size_t length, size_t cell) {
        for_each_vector(length, [&](size_t at, size_t count) {
          const Vec value = load<Vec>(values + first + at, count);
          store(lows + cell + at, lesser(value, load<Vec>(lows + cell + at, count)), count);
          store(highs + cell + at, greater(value, load<Vec>(highs + cell + at, count)), count);
        });
      });
}

}  // namespace
}  // namespace lorafuse::kernel
