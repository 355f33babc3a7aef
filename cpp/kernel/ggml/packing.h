// Reads and writes the blocks of every ggml type, as the table in types.h lays them out.
#pragma once

#include "../codecs/small_float.h"
#include "levels.h"

namespace lorafuse::kernel::ggml {
namespace {

// The bytes of one block of each row, in lanes. A block need not start at a word.
struct Bytes {
  Words* words;
  size_t start;

  // Four bytes. Any that are past the block's end are arbitrary.
  Words read(size_t at) const {
    const Words* word = words + (start + at) / 4;
    const uint32_t shift = (start + at) % 4 * 8;
    return shift ? word[0] >> shift | word[1] << (32 - shift) : word[0];
  }

  // Sets bits in four bytes.
  void set(size_t at, Words bits) const {
    Words* word = words + (start + at) / 4;
    const uint32_t shift = (start + at) % 4 * 8;
    word[0] |= bits << shift;
    if (shift) {
      word[1] |= bits >> (32 - shift);
    }
  }

  // A field, or with `copies` of 0x01010101 the same field of four bytes.
  Words read(Place place, uint32_t copies = 1) const {
    return read(place.byte) >> static_cast<uint32_t>(place.shift) &
           ((1u << place.bits) - 1) * copies;
  }

  void set(Place place, Words field, uint32_t copies = 1) const {
    set(place.byte, (field & ((1u << place.bits) - 1) * copies)
                        << static_cast<uint32_t>(place.shift));
  }
};

// The grids of a block's groups. A type with one group has multipliers of 1.
struct Grids {
  Grid unit;
  Grid multipliers[kMostGroups];

  Grid of(size_t group) const {
    return {unit.scale * multipliers[group].scale, unit.bias * multipliers[group].bias};
  }
};

inline Vec read_multiplier(const Type& type, Bytes bytes, size_t group, bool of_bias) {
  const auto [low, high] = multiplier_places(type, group, of_bias);
  const Words code = bytes.read(low) | bytes.read(high) << static_cast<uint32_t>(low.bits);
  return to_floats((code ^ type.multipliers.flip()) - static_cast<uint32_t>(type.multipliers.zero));
}

inline void write_multiplier(const Type& type, Bytes bytes, size_t group, bool of_bias, Vec value) {
  const auto [low, high] = multiplier_places(type, group, of_bias);
  const Words code =
      (to_words(value) + static_cast<uint32_t>(type.multipliers.zero)) ^ type.multipliers.flip();
  bytes.set(low, code);
  bytes.set(high, code >> static_cast<uint32_t>(low.bits));
}

// The types with multipliers store the negative of their bias.
inline uint32_t bias_sign(const Type& type) { return type.has_multipliers() ? 0x8000 : 0; }

[[gnu::noinline]] void read_grids(const Type& type, Bytes bytes, size_t groups, Grids& grids) {
  const Words scale = bytes.read(type.scale_at);
  grids.unit = {type.spacing == Spacing::SmallFloat ? PowerScale::decode(scale & 0xff)
                                                    : from_bits(Float::F16, scale & 0xffff)};
  if (type.has_bias()) {
    grids.unit.bias = from_bits(Float::F16, (bytes.read(type.bias_at) & 0xffff) ^ bias_sign(type));
  }
  grids.multipliers[0] = {splat(1), splat(1)};
  for (size_t j = 0; type.has_multipliers() && j < groups; ++j) {
    grids.multipliers[j] = {read_multiplier(type, bytes, j, false),
                            type.has_bias() ? read_multiplier(type, bytes, j, true) : splat(1)};
  }
}

// Clears the block first. A tile's blocks must be written in order, since they can share a word.
[[gnu::noinline]] void write_grids(const Type& type, Bytes bytes, size_t groups,
                                   const Grids& grids) {
  for (size_t word = (bytes.start + 3) / 4; word * 4 < bytes.start + type.bytes; ++word) {
    bytes.words[word] = Words{};
  }
  const Grid unit = type.has_multipliers() ? grids.unit : grids.of(0);
  bytes.set(type.scale_at, type.spacing == Spacing::SmallFloat ? PowerScale::encode(unit.scale)
                                                               : to_bits(Float::F16, unit.scale));
  if (type.has_bias()) {
    bytes.set(type.bias_at, to_bits(Float::F16, unit.bias) ^ bias_sign(type));
  }
  for (size_t j = 0; type.has_multipliers() && j < groups; ++j) {
    write_multiplier(type, bytes, j, false, grids.multipliers[j].scale);
    if (type.has_bias()) {
      write_multiplier(type, bytes, j, true, grids.multipliers[j].bias);
    }
  }
}

// Codes are handled four at a time, one in each byte of a word. Q5_0 and Q5_1 keep the fifth bits
// of such codes in one nibble, and these factors spread a nibble over the bytes and gather it
// again.
constexpr uint32_t kEachByte = 0x01010101, kSpread = 0x00204081, kGather = 0x10204080;

[[gnu::noinline]] void read_codes(const Type& type, Bytes bytes, size_t count, Vec* out) {
  const Integers codes = type.codes;
  with_levels(type, [&](auto levels) {
    for (size_t i = 0; i < count; i += 4) {
      Words four = bytes.read(codes.low.place(i), kEachByte) ^ codes.flip() * kEachByte;
      if (codes.high.bits) {
        const Place high = codes.high.place(i);
        four |= (codes.high.run == 1 ? bytes.read({high.byte, high.shift, 4}) * kSpread & kEachByte
                                     : bytes.read(high, kEachByte))
                << static_cast<uint32_t>(codes.low.bits);
      }
#pragma GCC unroll 4
      for (uint32_t k = 0; k < 4; ++k) {
        out[i + k] = levels.decode(four >> 8 * k & 0xff);
      }
    }
  });
}

// Writes the levels of one group, after `write_grids`.
[[gnu::noinline]] void write_codes(const Type& type, Bytes bytes, size_t group, const Vec* in) {
  const Integers codes = type.codes;
  with_levels(type, [&](auto levels) {
    for (size_t i = group * type.group, end = i + type.group; i < end; i += 4, in += 4) {
      Words four{};
#pragma GCC unroll 4
      for (uint32_t k = 0; k < 4; ++k) {
        four |= levels.encode(in[k]) << 8 * k;
      }
      bytes.set(codes.low.place(i), four ^ codes.flip() * kEachByte, kEachByte);
      if (codes.high.bits) {
        const Place high = codes.high.place(i);
        four >>= static_cast<uint32_t>(codes.low.bits);
        if (codes.high.run == 1) {
          bytes.set({high.byte, high.shift, 4}, (four & kEachByte) * kGather >> 28);
        } else {
          bytes.set(high, four, kEachByte);
        }
      }
    }
  });
}

// To the rest of the kernels, a block is one group whose levels are its values. Only the rounding
// in rounding.h looks inside.
struct Codec {
  static Layout layout(const Format& format) { return {{kTypes[format.variant].bytes}}; }

  static Grid unpack(const Format& format, const Parts& parts, size_t index, Vec* values) {
    const Type& type = kTypes[format.variant];
    const Bytes bytes{parts[0], index * type.bytes};
    const size_t groups = format.group / type.group;
    Grids grids;
    read_grids(type, bytes, groups, grids);
    read_codes(type, bytes, format.group, values);
    for (size_t j = 0; j < groups; ++j, values += type.group) {
      const Grid grid = grids.of(j);
      for (size_t i = 0; i < type.group; ++i) {
        values[i] = fma(values[i], grid.scale, grid.bias);
      }
    }
    return {splat(1)};
  }
};

}  // namespace
}  // namespace lorafuse::kernel::ggml
