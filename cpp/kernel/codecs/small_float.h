// MLX's mxfp4, mxfp8 and nvfp4. Their parts are the codes, which are small floats, and one byte of
// scale for each group.
#pragma once

#include "../grids.h"
#include "../lanes.h"

namespace lorafuse::kernel {
namespace {

// A scale that is a power of two.
struct PowerScale {
  static Vec decode(Words code) { return select(code == 0, splat(0x1p-127f), Vec(code << 23)); }
  static Words encode(Vec scale) { return Words(scale) >> 23 & 0xff; }
  static Vec closest(Vec x) { return binade(Vec(Words(greater(x, splat(0x1p-126f))) + 0x400000)); }
  static Vec at_least(Vec x) { return binade(Vec(Words(greater(x, splat(0x1p-126f))) + 0x7fffff)); }
};

// A scale that is an 8-bit float.
struct FloatScale : E4M3 {
  static Vec closest(Vec x, float nudge = 0) {
    return nearest(clamp(x, splat(0x1p-9f), splat(highest)), splat(nudge), 1);
  }
  static Vec at_least(Vec x) {
    return select(x <= highest, closest(x, kLargestNudge), splat(__builtin_inff()));
  }
};

template <typename Levels, typename Scale>
struct SmallFloatCodec {
  static Layout layout(const Format& format) { return {{format.group * Levels::bits / 8, 1}}; }

  static Grid unpack(const Format& format, const Parts& parts, size_t index, Vec* levels) {
    read_levels<Levels::bits>(
        parts[0], index * format.group, format.group,
        [](Words code) { return Levels::decode(code); }, levels);
    return {Scale::decode(read_field(parts[1], 8, index))};
  }

  static void pack(const Format& format, const Parts& parts, size_t index, const Grid& grid,
                   const Vec* levels) {
    write_fields<Levels::bits>(parts[0], index * format.group, format.group,
                               [&](size_t i) { return Levels::encode(levels[i]); });
    write_field(parts[1], 8, index, Scale::encode(grid.scale) & 0xff);
  }

  static Levels levels(const Format&) { return {}; }

  static Grid move_grid(const Format& from, const Format& to, Group& group,
                        const Summary& summary) {
    return move_scale<Scale>(from, to, group, summary, Levels{});
  }
};

}  // namespace
}  // namespace lorafuse::kernel
