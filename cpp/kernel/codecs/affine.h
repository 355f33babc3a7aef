// MLX's affine format. Its parts are the codes, as a stream of bits, the scales and the biases.
#pragma once

#include "../grids.h"
#include "../lanes.h"

namespace lorafuse::kernel {
namespace {

template <size_t Bits>
struct Width {
  static constexpr size_t bits = Bits;
};

// Calls `body` with the width as a compile-time constant, so that its shifts are constants.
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

struct AffineCodec {
  static Layout layout(const Format& format) {
    return {{format.group * format.bits / 8, size_of(format.real), size_of(format.real)}};
  }

  static Grid unpack(const Format& format, const Parts& parts, size_t index, Vec* levels) {
    with_width(format.bits, [&](auto width) {
      read_levels<decltype(width)::bits>(
          parts[0], index * format.group, format.group, [](Words code) { return to_floats(code); },
          levels);
    });
    const size_t bits = 8 * size_of(format.real);
    return {from_bits(format.real, read_field(parts[1], bits, index)),
            from_bits(format.real, read_field(parts[2], bits, index))};
  }

  static void pack(const Format& format, const Parts& parts, size_t index, const Grid& grid,
                   const Vec* levels) {
    with_width(format.bits, [&](auto width) {
      // Joining neighbors while they are floats takes one operation a code, in place of three.
      constexpr size_t Bits = decltype(width)::bits, Joined = Bits <= 6 ? 4 : 2;
      const size_t count = format.group / Joined;
      write_fields<Bits * Joined>(parts[0], index * count, count, [&](size_t i) {
        Vec joined = levels[i * Joined];
        for (size_t k = 1; k < Joined; ++k) {
          joined = fma(levels[i * Joined + k], splat(1 << (k * Bits)), joined);
        }
        return to_words(joined);
      });
    });
    const size_t bits = 8 * size_of(format.real);
    write_field(parts[1], bits, index, to_bits(format.real, grid.scale));
    write_field(parts[2], bits, index, to_bits(format.real, grid.bias));
  }

  static EvenLevels levels(const Format& format) {
    return {0, static_cast<float>((1 << format.bits) - 1)};
  }

  static Grid move_grid(const Format& from, const Format& to, Group& group,
                        const Summary& summary) {
    return move_scale_and_bias(from, to, group, summary);
  }
};

}  // namespace
}  // namespace lorafuse::kernel
