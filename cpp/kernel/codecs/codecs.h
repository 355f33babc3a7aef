// The list of codecs. A codec says how one format is stored, with these static functions:
//
//   layout      How many bytes a quantization group takes in each part of a block.
//   unpack      Reads the levels and the grid of a tile's group number `index`.
//   pack        Writes them. It is called for a tile's groups in order.
//   levels      The set of levels that its codes stand for, such as one from levels.h.
//   move_grid   The grid for an updated group: the old one, or one from grids.h.
//
// The update, the rounding and its measurement are shared, and know no format. In ggml's types
// several groups can share a scale, so ../ggml/rounding.h takes the place of the last three.
#pragma once

#include "../ggml/packing.h"
#include "affine.h"
#include "dense.h"
#include "small_float.h"

namespace lorafuse::kernel {
namespace {

// Calls `quantized` with the codec of a quantized format, or else `dense` with that of floats.
template <typename Dense, typename Quantized>
inline auto with_codec(Coding coding, Dense dense, Quantized quantized) {
  switch (coding) {
    case Coding::Dense:
      return dense(DenseCodec{});
    case Coding::Affine:
      return quantized(AffineCodec{});
    case Coding::Mxfp4:
      return quantized(SmallFloatCodec<E2M1, PowerScale>{});
    case Coding::Mxfp8:
      return quantized(SmallFloatCodec<E4M3, PowerScale>{});
    case Coding::Nvfp4:
      return quantized(SmallFloatCodec<E2M1, FloatScale>{});
    case Coding::Ggml:
      return quantized(ggml::Codec{});
  }
  __builtin_unreachable();
}

template <typename Body>
inline auto with_codec(Coding coding, Body body) {
  return with_codec(coding, body, body);
}

}  // namespace
}  // namespace lorafuse::kernel
