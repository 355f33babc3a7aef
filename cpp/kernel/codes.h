// MLX's quantised formats: where a row's parts lie, and how its codes are packed and decoded.
#pragma once

#include "simd.h"

namespace lorafuse::kernel {
namespace {

// Byte offsets of one row's parts within a block.
struct RowParts {
  size_t codes, scales, biases;
};

inline RowParts locate(const Format& format, const Block& block, size_t row) {
  const size_t codes = block.cols * format.bits / 8;
  const size_t scale = format.coding == Coding::Affine ? size_of(format.real) : 1;
  const size_t scales = block.cols / format.group * scale;
  const size_t first_scale = block.rows * codes + row * scales;
  return {row * codes, first_scale, first_scale + block.rows * scales};
}

// Calls `body` with the width as a compile-time constant, so that its shifts are constants.
template <size_t Bits>
struct Width {
  static constexpr size_t bits = Bits;
};

template <typename Body>
inline void with_width(size_t bits, Body body) {
  switch (bits) {
    case 2:
      return body(Width<2>{});
    case 3:
      return body(Width<3>{});
    case 4:
      return body(Width<4>{});
    case 5:
      return body(Width<5>{});
    case 6:
      return body(Width<6>{});
    default:
      return body(Width<8>{});
  }
}

// A row is one little-endian bit stream. This many codes are the fewest that fill whole bytes.
constexpr size_t codes_in_run(size_t bits) { return 8 % bits == 0 ? 8 / bits : 8; }

inline void unpack(const uint8_t* __restrict packed, size_t bits, size_t count,
                   uint8_t* __restrict codes) {
  with_width(bits, [&](auto width) {
    constexpr size_t Bits = decltype(width)::bits, Run = codes_in_run(Bits), Bytes = Run * Bits / 8;
    for (size_t run = 0; run < count / Run; ++run) {
      const auto word = Bytes == 1 ? packed[run] : load<uint64_t, 1>(packed + run * Bytes, Bytes);
      for (size_t i = 0; i < Run; ++i) {
        codes[run * Run + i] = (word >> (i * Bits)) & ((1u << Bits) - 1);
      }
    }
  });
}

inline void pack(const uint8_t* __restrict codes, size_t bits, size_t count,
                 uint8_t* __restrict packed) {
  with_width(bits, [&](auto width) {
    constexpr size_t Bits = decltype(width)::bits, Run = codes_in_run(Bits), Bytes = Run * Bits / 8;
    for (size_t run = 0; run < count / Run; ++run) {
      uint64_t word = 0;
      for (size_t i = 0; i < Run; ++i) {
        word |= uint64_t{codes[run * Run + i]} << (i * Bits);
      }
      for (size_t i = 0; i < Bytes; ++i) {
        packed[run * Bytes + i] = static_cast<uint8_t>(word >> (i * 8));
      }
    }
  });
}

inline float from_e2m1(uint8_t code) {
  static constexpr float magnitudes[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
  return code & 8 ? -magnitudes[code & 7] : magnitudes[code & 7];
}

inline float from_e4m3(uint8_t code) {
  const uint32_t rest = code & 0x7f;
  const float normal = __builtin_bit_cast(float, (rest << 20) + (120u << 23));
  const float magnitude = rest < 8 ? static_cast<float>(rest) / 512 : normal;
  return code & 0x80 ? -magnitude : magnitude;
}

inline float from_e8m0(uint8_t code) {
  return __builtin_bit_cast(float, code == 0 ? 1u << 22 : uint32_t{code} << 23);
}

// One quantised row, taken apart.
struct Unpacked {
  uint8_t* codes;  // [cols]
  float* scales;   // [groups]
  float* biases;   // [groups], affine only
};

inline void decode_affine(const Unpacked& row, size_t cols, size_t group,
                          float* __restrict values) {
  const uint8_t* __restrict codes = row.codes;
  for (size_t g = 0; g < cols / group; ++g) {
    const float scale = row.scales[g], bias = row.biases[g];
    for (size_t first = g * group; first < (g + 1) * group; first += 32) {
      for (size_t i = first; i < first + 32; ++i) {
        values[i] = static_cast<float>(codes[i]) * scale + bias;
      }
    }
  }
}

// Decodes a row of the block's input to f32. A quantised row is also left in `unpacked`.
inline void decode_row(const Block& block, size_t row, const Unpacked& unpacked, float* values) {
  const Format& format = block.from;
  const size_t cols = block.cols;
  if (format.coding == Coding::Dense) {
    return decode_floats(format.real, block.input + row * cols * size_of(format.real), cols,
                         values);
  }
  const RowParts parts = locate(format, block, row);
  const size_t groups = cols / format.group;
  unpack(block.input + parts.codes, format.bits, cols, unpacked.codes);
  if (format.coding == Coding::Affine) {
    decode_floats(format.real, block.input + parts.scales, groups, unpacked.scales);
    decode_floats(format.real, block.input + parts.biases, groups, unpacked.biases);
    return decode_affine(unpacked, cols, format.group, values);
  }
  for (size_t g = 0; g < groups; ++g) {
    const uint8_t stored = block.input[parts.scales + g];
    const float scale = format.coding == Coding::Nvfp4 ? from_e4m3(stored) : from_e8m0(stored);
    for (size_t i = g * format.group; i < (g + 1) * format.group; ++i) {
      const uint8_t code = unpacked.codes[i];
      values[i] = scale * (format.bits == 4 ? from_e2m1(code) : from_e4m3(code));
    }
  }
}

}  // namespace
}  // namespace lorafuse::kernel
