// Floats, as the source or the result of a quantized block. Each is its own level.
#pragma once

#include "../floats.h"
#include "../group.h"
#include "../lanes.h"

namespace lorafuse::kernel {
namespace {

struct DenseCodec {
  static Layout layout(const Format& format) { return {{format.group * size_of(format.real)}}; }

  static Grid unpack(const Format& format, const Parts& parts, size_t index, Vec* levels) {
    with_type(format.real, [&](auto tag) {
      constexpr Float Type = decltype(tag)::type;
      read_fields<8 * size_of(Type)>(
          parts[0], index * format.group, format.group,
          [&](size_t i, Words bits) { levels[i] = from_bits(Type, bits); });
    });
    return {splat(1)};
  }

  // Rounds the values to the nearest, and calls `stored(i, value)` with each result.
  template <typename Stored>
  static void pack(const Format& format, const Parts& parts, size_t index, const Vec* values,
                   Stored stored) {
    with_type(format.real, [&](auto tag) {
      constexpr Float Type = decltype(tag)::type;
      write_fields<8 * size_of(Type)>(parts[0], index * format.group, format.group, [&](size_t i) {
        const Words bits = to_bits(Type, values[i]);
        stored(i, from_bits(Type, bits));
        return bits;
      });
    });
  }
};

}  // namespace
}  // namespace lorafuse::kernel
