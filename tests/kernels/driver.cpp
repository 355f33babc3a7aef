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

size_t bytes(Format format, size_t rows, size_t cols) {
  const size_t real = format.real == Float::F32 ? 4 : 2;
  return rows * (format.coding == Coding::Dense
                     ? cols * real
                     : cols * format.bits / 8 + cols / format.group * 2 * real);
}

std::vector<uint8_t> fuse(Block& block, const void* input, Format from, Format to) {
  std::vector<uint8_t> output(bytes(to, block.rows, block.cols));
  block.input = static_cast<const uint8_t*>(input);
  block.from = from;
  block.to = to;
  const bool finite = KERNELS.fuse(block, output.data()).finite;
  note(&finite, 1);
  note(output.data(), output.size());
  return output;
}

void run_case() {
  static constexpr uint32_t widths[] = {2, 3, 4, 5, 6, 8};
  const auto real = static_cast<Float>(next() % 3);
  const bool is_affine = next() % 2;
  const uint32_t group = 32u << next() % 3;
  const auto format = [&] {
    return is_affine ? Format{Coding::Affine, real, widths[next() % 6], group}
                     : Format{Coding::Dense, real, 0, 0};
  };
  Block block{};
  block.rows = 1 + next() % 30;
  block.cols = is_affine ? group * (1 + next() % 5) : 1 + next() % 300;
  std::vector<Line> scratch(scratch_lines(block.cols));
  block.scratch = scratch.data()->values;
  const Format f32{Coding::Dense, Float::F32, 0, 0}, stored = format();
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
  const std::vector<int8_t> anchors(block.cols / group, static_cast<int8_t>(next() % 33) - 1);
  block.left = left.data();
  block.right = right.data();
  block.row_gain = next() % 3 ? nullptr : row_gain.data();
  block.col_gain = next() % 4 ? nullptr : col_gain.data();
  block.extra = next() % 4 ? nullptr : extra.data();
  block.anchors = is_affine ? anchors.data() : nullptr;
  for (const Format to : {stored, format(), f32}) {
    fuse(block, base.data(), stored, to);
  }
  if (!is_affine && !block.row_gain && !block.col_gain && !block.extra) {
    Block dora = block;
    dora.magnitudes = row_gain.data();
    dora.strength = 0.5;
    fuse(dora, base.data(), stored, stored);
  }
  for (const bool by_column : {false, true}) {
    std::vector<double> sums(by_column ? block.cols : block.rows);
    KERNELS.square_sums(block, by_column, sums.data());
    note(sums.data(), sums.size() * sizeof(double));
  }
}

}  // namespace

int main() {
  for (int i = 0; i < 1500; ++i) {
    run_case();
  }
  std::printf("%016llx\n", static_cast<unsigned long long>(digest));
}
