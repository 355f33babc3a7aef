// Where each of ggml's types keeps the fields of a block.
//
// A value is `level * scale + bias`. A block of 32 values is one quantization group. A block of 256
// has several, and each group's scale and bias are integer multiples of the block's own.
#pragma once

#include "../simd.h"

namespace lorafuse::kernel::ggml {
namespace {

constexpr size_t kMostGroups = 16;

// Some bits of one byte of a block.
struct Place {
  size_t byte, shift, bits;
};

// A series of fields from byte `offset` on. The first `run` fields are the lowest bits of `run`
// bytes, and the next are the bits above those. When those bytes are full, more follow.
struct Plane {
  size_t offset = 0, bits = 0, run = 1;

  Place place(size_t index) const {
    const size_t bit = (index >> __builtin_ctzll(run)) * bits;
    return {offset + bit / 8 * run + (index & (run - 1)), bit % 8, bits};
  }
};

// Integers that are stored with `zero` added, and whose high bits may lie apart from the low ones.
// Those of 8 bits are in two's complement, which differs from that only in the top bit.
struct Integers {
  int zero = 0;
  Plane low{}, high{};

  uint32_t flip() const { return low.bits == 8 ? 0x80 : 0; }
};

enum class Spacing : uint8_t { Even, Uneven, SmallFloat };

constexpr size_t kNone = ~size_t{0};

struct Type {
  size_t bytes, group;
  size_t scale_at, bias_at;  // Both are f16, except for the scale byte of MXFP4.
  Integers codes;
  Spacing spacing = Spacing::Even;
  float top_multiplier = 1;
  Integers multipliers{};  // Those of the scales come before those of the biases.

  bool has_bias() const { return bias_at != kNone; }
  bool has_multipliers() const { return top_multiplier > 1; }
};

// In the order of `FUSABLE` in src/common/ggml.rs.
// clang-format off
constexpr Type kTypes[] = {
    /* Q4_0   */ { 18, 32,   0, kNone, {  8, { 2, 4, 16}}},
    /* Q4_1   */ { 20, 32,   0,     2, {  0, { 4, 4, 16}}},
    /* Q5_0   */ { 22, 32,   0, kNone, { 16, { 6, 4, 16}, {  2, 1,  1}}},
    /* Q5_1   */ { 24, 32,   0,     2, {  0, { 8, 4, 16}, {  4, 1,  1}}},
    /* Q8_0   */ { 34, 32,   0, kNone, {128, { 2, 8, 32}}},
    /* Q2_K   */ { 84, 16,  80,    82, {  0, {16, 2, 32}},
                   Spacing::Even,   15, {  0, {  0, 4, 16}}},
    /* Q3_K   */ {110, 16, 108, kNone, {  4, {32, 2, 32}, {  0, 1, 32}},
                   Spacing::Even,   31, { 32, { 96, 4,  8}, {104, 2, 4}}},
    /* Q4_K   */ {144, 32,   0,     2, {  0, {16, 4, 32}},               Spacing::Even, 63},
    /* Q5_K   */ {176, 32,   0,     2, {  0, {48, 4, 32}, { 16, 1, 32}}, Spacing::Even, 63},
    /* Q6_K   */ {210, 16, 208, kNone, { 32, { 0, 4, 64}, {128, 2, 32}},
                   Spacing::Even,  127, {128, {192, 8, 16}}},
    /* IQ4_NL */ { 18, 32,   0, kNone, {  0, { 2, 4, 16}},               Spacing::Uneven},
    /* IQ4_XS */ {136, 32,   0, kNone, {  0, { 8, 4, 16}},
                   Spacing::Uneven, 31, { 32, {  4, 4,  1}, {  2, 2, 1}}},
    /* MXFP4  */ { 17, 32,   0, kNone, {  0, { 1, 4, 16}},               Spacing::SmallFloat},
};
// clang-format on

struct Places {
  Place low, high;
};

// Where a group's multiplier of the scale, or of the bias, lies.
inline Places multiplier_places(const Type& type, size_t group, bool of_bias) {
  if (type.multipliers.low.bits) {
    const size_t index = group + (of_bias ? kMostGroups : 0);
    return {type.multipliers.low.place(index), type.multipliers.high.place(index)};
  }
  // Q4_K and Q5_K give a byte to each multiplier of the first four groups. Its two spare bits
  // complete a nibble that belongs to one of the last four.
  const size_t byte = (of_bias ? 8 : 4) + group % 4;
  return group < 4 ? Places{{byte, 0, 6}, {}}
                   : Places{{8 + group, of_bias ? 4u : 0u, 4}, {byte, 6, 2}};
}

}  // namespace
}  // namespace lorafuse::kernel::ggml
