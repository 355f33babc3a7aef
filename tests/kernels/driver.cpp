// Runs the kernels, without MLX, over many shapes and formats, and prints a digest of all that they
// write. Every buffer has its exact size, so a sanitiser sees any access past one.
#include <cstdio>
#include <cstring>
#include <vector>

#include "kernel/kernel.h"

using namespace lorafuse::kernel;

namespace {

uint64_t state = 1, digest = 0;

uint32_t next() {
  state = state * 6364136223846793005u + 1442695040888963407u;
  return static_cast<uint32_t>(state >> 33);
}

void note(const void* data, size_t bytes) {
  for (size_t i = 0; i < bytes; ++i) {
    digest = (digest ^ static_cast<const uint8_t*>(data)[i]) * 0x100000001b3u;
  }
}

std::vector<float> floats(size_t count, float size) {
  std::vector<float> values(count);
  for (float& value : values) {
    value = (static_cast<float>(next() % 2001) - 1000) / 1000 * size;
  }
  return values;
}

// The bits, values and bytes of a block of each ggml type, in the kernels' order.
constexpr uint32_t kGgml[][3] = {{4, 32, 18},   {4, 32, 20},   {5, 32, 22},   {5, 32, 24},
                                 {8, 32, 34},   {2, 256, 84},  {3, 256, 110}, {4, 256, 144},
                                 {5, 256, 176}, {6, 256, 210}, {4, 32, 18},   {4, 256, 136},
                                 {4, 32, 17}};
constexpr uint8_t kQ8_0 = 4;

Format ggml(uint8_t variant) {
  return {Coding::Ggml, Float::F16, kGgml[variant][0], kGgml[variant][1], variant};
}

size_t bytes(Format format, size_t rows, size_t cols) {
  if (format.coding == Coding::Ggml) {
    return rows * cols / format.group * kGgml[format.variant][2];
  }
  const size_t real = format.real == Float::F32 ? 4 : 2;
  const size_t of_group = format.coding == Coding::Affine ? 2 * real : 1;
  return rows * (format.coding == Coding::Dense
                     ? cols * real
                     : cols * format.bits / 8 + cols / format.group * of_group);
}

// Points the block at its input, and returns the scratch memory that it then needs.
std::vector<Line> prepare(Block& block, const void* input, Format from, Format to) {
  block.input = static_cast<const uint8_t*>(input);
  block.from = from;
  block.to = to;
  std::vector<Line> scratch(scratch_lines(block));
  block.scratch = scratch.data()->values;
  return scratch;
}

std::vector<uint8_t> fuse(Block block, const void* input, Format from, Format to) {
  std::vector<uint8_t> output(bytes(to, block.rows, block.cols));
  const auto scratch = prepare(block, input, from, to);
  const bool finite = KERNELS.fuse(block, output.data()).finite;
  note(&finite, 1);
  note(output.data(), output.size());
  return output;
}

void run_case() {
  static constexpr uint32_t widths[] = {2, 3, 4, 5, 6, 8};
  const auto real = static_cast<Float>(next() % 3);
  static constexpr Format small_floats[] = {{Coding::Mxfp4, Float::BF16, 4, 32},
                                            {Coding::Mxfp8, Float::BF16, 8, 32},
                                            {Coding::Nvfp4, Float::BF16, 4, 16}};
  const uint32_t kind = next() % 11, group = 32u << next() % 3;
  const bool is_dense = kind >= 8, is_ggml = !is_dense && kind >= 5;
  const auto format = [&] {
    return kind < 3   ? small_floats[kind]
           : is_ggml  ? ggml(kQ8_0)
           : is_dense ? Format{Coding::Dense, real, 0, 0}
                      : Format{Coding::Affine, real, widths[next() % 6], group};
  };
  const Format f32{Coding::Dense, Float::F32, 0, 0},
      stored = is_ggml ? ggml(next() % 13) : format();
  Block block{};
  block.rows = 1 + next() % 40;
  // A few blocks are wider than a tile.
  const size_t extra_cols = next() % 30 ? 0 : kTileCols;
  block.cols = extra_cols + (is_dense ? 1 + next() % 300 : stored.group * (1 + next() % 5));
  const auto base = fuse(block, floats(block.rows * block.cols, 1).data(), f32, stored);

  block.rank = next() % 20;
  block.seed = next();
  const size_t panels = (block.cols + kPanel - 1) / kPanel;
  const auto left = floats(block.rows * block.rank, next() % 2 ? 0.01f : 1);
  auto right = floats(panels * block.rank * kPanel, 1);
  for (size_t at = 0; at < right.size(); ++at) {
    right[at] *= at / (block.rank * kPanel) * kPanel + at % kPanel < block.cols;
  }
  const auto row_gain = floats(block.rows, 1), col_gain = floats(block.cols, 1);
  const auto extra = floats(block.rows * block.cols, 0.01f);
  const std::vector<int16_t> anchors(block.cols / 32, static_cast<int16_t>(next() % 33) - 1);
  block.left = left.data();
  block.right = right.data();
  block.row_gain = next() % 3 ? nullptr : row_gain.data();
  block.col_gain = next() % 4 ? nullptr : col_gain.data();
  block.extra = next() % 4 ? nullptr : extra.data();
  block.anchors = stored.coding == Coding::Affine || is_ggml ? anchors.data() : nullptr;
  for (const Format to :
       {stored, kind == 0 ? small_floats[1] : format(), Format{Coding::Dense, real, 0, 0}}) {
    fuse(block, base.data(), stored, to);
  }
  if (is_dense && !block.row_gain && !block.col_gain && !block.extra) {
    Block dora = block;
    dora.magnitudes = row_gain.data();
    dora.strength = 0.5;
    fuse(dora, base.data(), stored, stored);
  }
  const auto scratch = prepare(block, base.data(), stored, f32);
  for (const bool by_column : {false, true}) {
    std::vector<double> sums(by_column ? block.cols : block.rows);
    KERNELS.square_sums(block, by_column, sums.data());
    note(sums.data(), sums.size() * sizeof(double));
  }
}

// Cells are runs that may cross rows, and whose columns may be in any order.
void run_cells_case() {
  const size_t rows = 1 + next() % 9, cols = 1 + next() % 200, width = 1 + next() % 70;
  const size_t count = rows * cols, cell_count = (count + width - 1) / width;
  std::vector<uint64_t> row_starts(rows);
  for (size_t row = 0; row < rows; ++row) {
    row_starts[row] = row * cols;
  }
  std::vector<uint32_t> places(cols);
  for (uint32_t& place : places) {
    place = next() % cols;
  }
  const auto scales = floats(cell_count, 0.1f), table = floats(16, 1);
  const std::vector<float> zeros(cell_count, 3);
  Cells cells{};
  cells.rows = rows;
  cells.cols = cols;
  cells.row_starts = row_starts.data();
  cells.places = next() % 3 ? nullptr : places.data();
  cells.width = width;
  cells.scales = scales.data();
  cells.levels = static_cast<LevelSet>(next() % 4);
  cells.zeros = cells.levels == LevelSet::Integers && next() % 2 ? zeros.data() : nullptr;
  cells.highest = 15;
  cells.table = table.data();

  std::vector<uint8_t> codes(count);
  for (uint8_t& code : codes) {
    code = static_cast<uint8_t>(next() % (cells.levels == LevelSet::E4M3 ? 127 : 16));
  }
  std::vector<float> weights(count), lows(cell_count), highs(cell_count);
  KERNELS.decode_cells(cells, codes.data(), weights.data());
  auto targets = floats(count, 0.01f);
  for (size_t at = 0; at < count; ++at) {
    targets[at] += weights[at];
  }
  KERNELS.widen_ranges(cells, targets.data(), lows.data(), highs.data());
  const Change change{weights.data(), targets.data(), next() % 2 == 0, next(), next()};
  KERNELS.round_cells(cells, change, codes.data());
  note(weights.data(), count * sizeof(float));
  note(lows.data(), cell_count * sizeof(float));
  note(highs.data(), cell_count * sizeof(float));
  note(codes.data(), count);
}

}  // namespace

int main() {
  for (int i = 0; i < 1500; ++i) {
    run_case();
    run_cells_case();
  }
  std::printf("%016llx\n", static_cast<unsigned long long>(digest));
}
