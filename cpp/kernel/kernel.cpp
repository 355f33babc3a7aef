// The kernels' entry points: decode, update, encode and measure, in one pass over a block.
#include "kernel.h"

#include "cells/rounding.h"
#include "dense.h"
#include "matmul.h"
#include "quantized.h"

namespace lorafuse::kernel {
namespace {

Totals fuse(const Block& block, uint8_t* output) {
  return is_dense(block) ? fuse_dense(block, output) : fuse_quantized(block, output);
}

void square_sums(const Block& block, bool by_column, double* sums) {
  for (size_t i = 0; i < (by_column ? block.cols : block.rows); ++i) {
    sums[i] = 0;
  }
  (is_dense(block) ? dense_square_sums : quantized_square_sums)(block, by_column, sums);
}

}  // namespace

const Kernels LORAFUSE_KERNELS{fuse,        square_sums,        decode_cells,       widen_ranges,
                               round_cells, add_product<float>, add_product<double>};

}  // namespace lorafuse::kernel
