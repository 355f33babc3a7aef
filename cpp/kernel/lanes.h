// Puts rows side by side, one in each lane of a vector, and reads and writes their bit fields.
//
// Quantized rows are worked on in this form. Code that reads as if it handled one row then handles
// a vector of them. A sum over a quantization group needs no shuffle, and adds in the same order at
// any vector width.
#pragma once

#include "simd.h"

namespace lorafuse::kernel {
namespace {

inline void transpose(Words (&square)[kLanes]) {
#pragma GCC unroll 4
  for (size_t round = 1; round < kLanes; round *= 2) {
    Words zipped[kLanes];
#pragma GCC unroll 8
    for (size_t i = 0; i < kLanes / 2; ++i) {
      zip(square[i], square[i + kLanes / 2], zipped[2 * i], zipped[2 * i + 1]);
    }
#pragma GCC unroll 16
    for (size_t i = 0; i < kLanes; ++i) {
      square[i] = zipped[i];
    }
  }
}

// Where some bytes of up to `kLanes` rows lie in memory.
struct Rows {
  size_t offset;  // of the first row's bytes
  size_t stride;
  size_t count;
  size_t bytes;  // in each row

  // How many vectors they take in lanes, with padding.
  size_t words() const { return (bytes + sizeof(Words) - 1) / sizeof(Words) * kLanes; }
  // How many of each row's bytes from `at` on fit in a vector.
  size_t bytes_from(size_t at) const {
    return bytes - at < sizeof(Words) ? bytes - at : sizeof(Words);
  }
  bool fills_square(size_t at) const { return count == kLanes && at + sizeof(Words) <= bytes; }
};

// Like `load`, which for a length that is not constant would be a call.
inline Words load_bytes(const uint8_t* from, size_t count) {
#if defined(__AVX512F__)
  return Words(_mm512_maskz_loadu_epi8(~0ull >> (64 - count), from));
#elif defined(__AVX2__)
  if (count % 4 == 0) {
    const Ints is_wanted = Ints{0, 4, 8, 12, 16, 20, 24, 28} < static_cast<int32_t>(count);
    return Words(_mm256_maskload_ps(reinterpret_cast<const float*>(from), __m256i(is_wanted)));
  }
#endif
  return load<Words, 1>(from, count);
}

// Puts bytes 4 i to 4 i + 3 of each row into its lane of `words[i]`, and pads with zeros.
[[gnu::noinline]] void to_lanes(const void* memory, Rows rows, Words* words) {
  const uint8_t* first = static_cast<const uint8_t*>(memory) + rows.offset;
  for (size_t at = 0; at < rows.bytes; at += sizeof(Words), words += kLanes) {
    const uint8_t* from = first + at;
    size_t stride = rows.stride;
    if (!rows.fills_square(at)) {
      for (size_t row = 0; row < kLanes; ++row) {
        words[row] =
            row < rows.count ? load_bytes(from + row * stride, rows.bytes_from(at)) : Words{};
      }
      from = reinterpret_cast<const uint8_t*>(words);
      stride = sizeof(Words);
    }
    Words square[kLanes];
#pragma GCC unroll 16
    for (size_t row = 0; row < kLanes; ++row) {
      square[row] = load<Words>(from + row * stride);
    }
    transpose(square);
#pragma GCC unroll 16
    for (size_t i = 0; i < kLanes; ++i) {
      words[i] = square[i];
    }
  }
}

// The reverse. It overwrites `words`.
[[gnu::noinline]] void from_lanes(Words* words, Rows rows, uint8_t* memory) {
  for (size_t at = 0; at < rows.bytes; at += sizeof(Words), words += kLanes) {
    Words square[kLanes];
#pragma GCC unroll 16
    for (size_t i = 0; i < kLanes; ++i) {
      square[i] = words[i];
    }
    transpose(square);
    const bool is_whole = rows.fills_square(at);
    uint8_t* first = memory + rows.offset + at;
    uint8_t* to = is_whole ? first : reinterpret_cast<uint8_t*>(words);
#pragma GCC unroll 16
    for (size_t row = 0; row < kLanes; ++row) {
      store(to + row * (is_whole ? rows.stride : sizeof(Words)), square[row]);
    }
    for (size_t row = 0; !is_whole && row < rows.count; ++row) {
      store<1>(first + row * rows.stride, words[row], rows.bytes_from(at));
    }
  }
}

// Field number `index` of each row, seen as a little-endian stream of fields of `bits` bits.
inline Words read_field(const Words* words, size_t bits, size_t index) {
  const size_t word = index * bits / 32, shift = index * bits % 32;
  Words field = words[word] >> shift;
  if (shift + bits > 32) {
    field |= words[word + 1] << (32 - shift);
  }
  return field & (~0u >> (32 - bits));
}

// Writes such a field. The fields of a word must be written in order, since the first clears it.
inline void write_field(Words* words, size_t bits, size_t index, Words field) {
  const size_t word = index * bits / 32, shift = index * bits % 32;
  words[word] = shift == 0 ? field : words[word] | field << shift;
  if (shift + bits > 32) {
    words[word + 1] = field >> (32 - shift);
  }
}

// The fewest fields that fill whole words.
constexpr size_t fields_in_run(size_t bits) { return 32 / (bits & -bits); }

// Calls `take(i, field)` for the `count` fields from number `first` on, which fill whole words.
template <size_t Bits, typename Take>
inline void read_fields(const Words* __restrict words, size_t first, size_t count, Take take) {
  constexpr size_t Run = fields_in_run(Bits);
  words += first * Bits / 32;
  for (size_t at = 0; at < count; at += Run, words += Run * Bits / 32) {
#pragma GCC unroll 32
    for (size_t i = 0; i < Run; ++i) {
      take(at + i, read_field(words, Bits, i));
    }
  }
}

// Sets `levels[i]` to `level(field)` for each of those fields.
template <size_t Bits, typename Level>
inline void read_levels(const Words* __restrict words, size_t first, size_t count, Level level,
                        Vec* levels) {
#if defined(__AVX512F__)
  if constexpr (Bits == 4) {
    // One register holds all sixteen levels, and the lookup ignores an index's other bits.
    const Vec table = level(Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15});
    return read_fields<32>(words, first / 8, count / 8, [&](size_t word, Words codes) {
#pragma GCC unroll 8
      for (size_t i = 0; i < 8; ++i) {
        levels[word * 8 + i] = _mm512_maskz_permutexvar_ps(0xffff, __m512i(codes >> 4 * i), table);
      }
    });
  }
#endif
  read_fields<Bits>(words, first, count, [&](size_t i, Words field) { levels[i] = level(field); });
}

// Sets those fields to `give(i)`.
template <size_t Bits, typename Give>
inline void write_fields(Words* __restrict words, size_t first, size_t count, Give give) {
  constexpr size_t Run = fields_in_run(Bits);
  words += first * Bits / 32;
  for (size_t at = 0; at < count; at += Run, words += Run * Bits / 32) {
#pragma GCC unroll 32
    for (size_t i = 0; i < Run; ++i) {
      write_field(words, Bits, i, give(at + i));
    }
  }
}

}  // namespace
}  // namespace lorafuse::kernel
