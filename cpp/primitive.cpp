// Our kernels as MLX primitives, and the choice of an instruction set.
#include <functional>
#include <stdexcept>
#include <vector>

#include "bridge.h"
#include "kernel/kernel.h"
#include "lorafuse/src/mlx/ffi.rs.h"
#include "mlx/primitives.h"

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
          format.bits, format.group};
}

// Runs a kernel over one block. Every input is evaluated before the primitive is made, so it works
// on the evaluating thread: the block was just read there, and is still in that core's cache.
class BlockPrimitive final : public mx::UnaryPrimitive {
 public:
  using Run = std::function<void(const kernel::Kernels&, const kernel::Block&, uint8_t*)>;

  // Evaluates `run` into an array of `bytes` bytes, which is the block's own buffer if it is as
  // large, `in_place` is set and nobody else holds it.
  static Owned evaluate(Array input, const BlockSpec& spec, const Operands& operands, size_t bytes,
                        bool in_place, Run run) {
    const kernel::Kernels* kernels = find_kernels(spec.set);
    if (!kernels) {
      throw std::invalid_argument("this processor lacks the chosen instruction set");
    }
    std::vector<Array> inputs;
    inputs.push_back(std::move(input));
    auto use = [&](const Owned& operand) -> const float* {
      return operand ? inputs.emplace_back(*operand).data<float>() : nullptr;
    };
    kernel::Block block{};
    block.rows = spec.rows;
    block.cols = spec.cols;
    block.rank = spec.rank;
    block.from = to_format(spec.from);
    block.to = to_format(spec.to);
    block.left = use(operands.left);
    block.right = use(operands.right);
    block.row_gain = use(operands.row_gain);
    block.col_gain = use(operands.col_gain);
    block.extra = use(operands.extra);
    block.anchors =
        operands.anchors ? inputs.emplace_back(*operands.anchors).data<int8_t>() : nullptr;
    block.magnitudes = use(operands.magnitudes);
    block.strength = spec.strength;
    block.seed = spec.seed;
    block.first_row = spec.first_row;

    auto primitive = std::make_shared<BlockPrimitive>(*kernels, block, in_place, std::move(run));
    Array output({static_cast<int32_t>(bytes)}, mx::uint8, std::move(primitive), std::move(inputs));
    output.eval();
    return own(std::move(output));
  }

  BlockPrimitive(const kernel::Kernels& kernels, kernel::Block block, bool in_place, Run run)
      : UnaryPrimitive(lorafuse::stream(false)),
        kernels_(kernels),
        block_(block),
        in_place_(in_place),
        run_(std::move(run)) {}

  void eval_cpu(const std::vector<Array>& inputs, Array& output) override {
    const Array& input = inputs[0];
    if (in_place_ && input.nbytes() == output.nbytes() && input.is_donatable()) {
      output.copy_shared_buffer(input, output.strides(), {true, true, true}, output.size());
    } else {
      output.set_data(mx::allocator::malloc(output.nbytes()));
    }
    thread_local std::vector<kernel::Line> scratch;
    scratch.resize(std::max(scratch.size(), kernel::scratch_lines(block_.cols)));
    block_.scratch = scratch.data()->values;
    block_.input = input.data<uint8_t>();
    run_(kernels_, block_, output.data<uint8_t>());
  }

  void eval_gpu(const std::vector<Array>&, Array&) override {
    throw std::logic_error("lorafuse's primitives run on the CPU");
  }

  const char* name() const override { return "LorafuseBlock"; }

 private:
  const kernel::Kernels& kernels_;
  kernel::Block block_;
  bool in_place_;
  Run run_;
};

}  // namespace

bool can_run(InstructionSet set) { return find_kernels(set) != nullptr; }

Owned fuse(Owned block, const BlockSpec& spec, const Operands& operands, size_t bytes, Sums& sums) {
  return BlockPrimitive::evaluate(
      std::move(*block), spec, operands, bytes, spec.from == spec.to,
      [&](const kernel::Kernels& kernels, const kernel::Block& work, uint8_t* output) {
        const kernel::Totals totals = kernels.fuse(work, output);
        sums = {totals.kept, totals.update, totals.error, totals.finite};
      });
}

Owned square_sums(const Array& block, const BlockSpec& spec, const Operands& operands,
                  bool by_column) {
  const size_t bytes = (by_column ? spec.cols : spec.rows) * sizeof(double);
  return BlockPrimitive::evaluate(
      block, spec, operands, bytes, false,
      [&](const kernel::Kernels& kernels, const kernel::Block& work, uint8_t* output) {
        kernels.square_sums(work, by_column, reinterpret_cast<double*>(output));
      });
}

}  // namespace lorafuse
