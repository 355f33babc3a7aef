// Runs our kernels over a block in MLX's memory, with the chosen instruction set.
//
// Every input has been evaluated, so a kernel is called directly and not through an MLX graph. It
// runs on the thread that just read the block, and needs no stream, which MLX cannot make safely
// while another thread of the process evaluates.
#include <algorithm>
#include <stdexcept>
#include <vector>

#include "bridge.h"
#include "kernel/kernel.h"
#include "lorafuse/src/mlx/ffi.rs.h"

namespace lorafuse {
namespace {

const kernel::Kernels* find_kernels(InstructionSet set) {
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (set == InstructionSet::Avx2 && avx2) {
    return &kernel::avx2;
  }
  if (set == InstructionSet::Avx512 && avx2 && __builtin_cpu_supports("avx512f") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return &kernel::avx512;
  }
#endif
  return set == InstructionSet::Baseline ? &kernel::baseline : nullptr;
}

kernel::Format to_format(const Format& format) {
  return {static_cast<kernel::Coding>(format.coding), static_cast<kernel::Float>(format.real),
          format.bits, format.group, format.variant};
}

const kernel::Kernels& kernels_for(InstructionSet set) {
  const kernel::Kernels* kernels = find_kernels(set);
  if (!kernels) {
    throw std::invalid_argument("this processor lacks the chosen instruction set");
  }
  return *kernels;
}

template <typename T>
const T* values(const Owned& operand) {
  return operand ? operand->data<T>() : nullptr;
}

kernel::Block describe(const Array& input, const BlockSpec& spec, const Operands& operands) {
  kernel::Block block{
      .rows = spec.rows,
      .cols = spec.cols,
      .rank = spec.rank,
      .from = to_format(spec.from),
      .to = to_format(spec.to),
      .input = input.data<uint8_t>(),
      .left = values<float>(operands.left),
      .right = values<float>(operands.right),
      .row_gain = values<float>(operands.row_gain),
      .col_gain = values<float>(operands.col_gain),
      .extra = values<float>(operands.extra),
      .magnitudes = values<float>(operands.magnitudes),
      .strength = spec.strength,
      .anchors = values<int16_t>(operands.anchors),
      .seed = spec.seed,
      .first_row = spec.first_row,
      .scratch = nullptr,
  };
  thread_local std::vector<kernel::Line> scratch;
  scratch.resize(std::max(scratch.size(), kernel::scratch_lines(block)));
  block.scratch = scratch.data()->values;
  return block;
}

template <typename T>
const T* or_null(rust::Slice<const T> slice) {
  return slice.empty() ? nullptr : slice.data();
}

kernel::Cells describe(const CellSpec& spec) {
  return {
      .rows = spec.row_starts.size(),
      .cols = spec.cols,
      .row_starts = spec.row_starts.data(),
      .places = or_null(spec.places),
      .width = spec.width,
      .scales = spec.scales.data(),
      .zeros = or_null(spec.zeros),
      .zero = spec.zero,
      .levels = static_cast<kernel::LevelSet>(spec.levels),
      .lowest = spec.lowest,
      .highest = spec.highest,
      .table = spec.table.data(),
  };
}

template <typename T>
kernel::Product<T> describe(const ProductSpec& spec, const T* left, const T* right, T* out) {
  return {
      .rows = spec.rows,
      .inner = spec.inner,
      .cols = spec.cols,
      .left = {left, spec.left[0], spec.left[1]},
      .right = {right, spec.right[0], spec.right[1]},
      .out = out,
  };
}

Owned allocate_bytes(size_t count) {
  const auto length = static_cast<int32_t>(count);
  return allocate(Dims(&length, 1), Element::U8);
}

// The input's own memory, as an array of bytes.
Owned reuse(const Array& input) {
  Array bytes({static_cast<int32_t>(input.nbytes())}, mx::uint8, nullptr, {});
  bytes.copy_shared_buffer(input, bytes.strides(), {true, true, true}, bytes.size());
  bytes.set_status(Array::Status::available);
  return own(std::move(bytes));
}

}  // namespace

bool can_run(InstructionSet set) { return find_kernels(set) != nullptr; }

Owned fuse(Owned block, const BlockSpec& spec, const Operands& operands, size_t bytes, Sums& sums) {
  const bool in_place = spec.from == spec.to && block->nbytes() == bytes && block->is_donatable();
  Owned output = in_place ? reuse(*block) : allocate_bytes(bytes);
  const kernel::Totals totals =
      kernels_for(spec.set).fuse(describe(*block, spec, operands), output->data<uint8_t>());
  sums = {totals.kept, totals.update, totals.error, totals.finite};
  return output;
}

Owned square_sums(const Array& block, const BlockSpec& spec, const Operands& operands,
                  bool by_column) {
  Owned output = allocate_bytes((by_column ? spec.cols : spec.rows) * sizeof(double));
  kernels_for(spec.set).square_sums(describe(block, spec, operands), by_column,
                                    output->data<double>());
  return output;
}

void decode_cells(const CellSpec& spec, rust::Slice<const uint8_t> codes,
                  rust::Slice<float> values) {
  kernels_for(spec.set).decode_cells(describe(spec), codes.data(), values.data());
}

void widen_ranges(const CellSpec& spec, Floats values, rust::Slice<float> lows,
                  rust::Slice<float> highs) {
  kernels_for(spec.set).widen_ranges(describe(spec), values.data(), lows.data(), highs.data());
}

Sums round_cells(const CellSpec& spec, const ChangeSpec& change, rust::Slice<uint8_t> codes) {
  const kernel::Totals totals = kernels_for(spec.set).round_cells(
      describe(spec),
      {change.weights.data(), change.targets.data(), change.is_on_grid, change.seed, change.first},
      codes.data());
  return {totals.kept, totals.update, totals.error, totals.finite};
}

void add_float_product(const ProductSpec& spec, Floats left, Floats right, rust::Slice<float> out) {
  kernels_for(spec.set).add_float_product(describe(spec, left.data(), right.data(), out.data()));
}

void add_double_product(const ProductSpec& spec, Doubles left, Doubles right,
                        rust::Slice<double> out) {
  kernels_for(spec.set).add_double_product(describe(spec, left.data(), right.data(), out.data()));
}

}  // namespace lorafuse
