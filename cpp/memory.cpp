// Turns a lack of memory into an exception.
//
// The allocators for Metal and CUDA throw by themselves. That of a build for the CPU alone returns
// null, and MLX's operations then write through it.
#include <sys/mman.h>

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <string>
#include <string_view>
#include <unordered_set>
#include <utility>
#include <vector>

#include "bridge.h"
#include "mlx/primitives.h"

namespace lorafuse {
namespace {

[[noreturn]] void out_of_memory(size_t bytes) {
  throw std::runtime_error("cannot allocate " + std::to_string(bytes) + " bytes");
}

// Whether the system would grant this many bytes now. No page is touched.
bool has_room(size_t bytes) {
  // The C library asks for a little more than it is asked for.
  const size_t length = bytes + (1 << 20);
  void* room = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return room != MAP_FAILED && munmap(room, length) == 0;
}

size_t saturating_add(size_t a, size_t b) {
  constexpr size_t most = std::numeric_limits<size_t>::max() / 4;
  return std::min(std::min(a, most) + std::min(b, most), most);
}

bool is_pending(const Array& array) {
  return array.status() == Array::Status::unscheduled && array.has_primitive();
}

// The most that MLX allocates for the one operation that makes `array`.
size_t bytes_needed(const Array& array) {
  const std::string_view name = array.primitive().name();
  for (std::string_view view : {"Broadcast", "ExpandDims", "Slice", "Squeeze", "Transpose"}) {
    if (name == view) {
      return 0;
    }
  }
  size_t bytes = array.nbytes();
  if (name == "Matmul") {
    // It first copies each factor that has gaps or repeats.
    for (const Array& factor : array.inputs()) {
      if (is_pending(factor) || !(factor.flags().row_contiguous || factor.flags().col_contiguous)) {
        bytes = saturating_add(bytes, factor.nbytes());
      }
    }
  }
  return bytes;
}

// The arrays that evaluating `result` computes, each after its inputs.
std::vector<Array> pending_arrays(const Array& result) {
  std::vector<Array> order;
  std::unordered_set<std::uintptr_t> seen;
  // Each array on the way down from the result, and how many of its inputs have been visited.
  std::vector<std::pair<const Array*, size_t>> path;
  const auto visit = [&](const Array& array) {
    if (is_pending(array) && seen.insert(array.id()).second) {
      path.emplace_back(&array, 0);
    }
  };
  visit(result);
  while (!path.empty()) {
    auto& [array, visited] = path.back();
    if (visited < array->inputs().size()) {
      visit(array->inputs()[visited++]);
    } else {
      order.push_back(*array);
      path.pop_back();
    }
  }
  return order;
}

bool has_room_for_all(const std::vector<Array>& arrays) {
  size_t total = 0;
  for (const Array& array : arrays) {
    total = saturating_add(total, bytes_needed(array));
  }
  return has_room(total);
}

}  // namespace

Array new_array(size_t bytes, mx::Shape shape, mx::Dtype dtype) {
  Array array(mx::allocator::malloc(bytes), std::move(shape), dtype);
  if (bytes > 0 && !array.buffer().ptr()) {
    out_of_memory(bytes);
  }
  return array;
}

void compute(Array& array) {
  if (has_gpu() || has_room_for_all(pending_arrays(array))) {
    return run_graph(array);
  }
  // Not all of the results fit at once, but each is freed when the last that needs it is done.
  for (Array& pending : pending_arrays(array)) {
    Array step = std::move(pending);
    if (const size_t bytes = is_pending(step) ? bytes_needed(step) : 0; !has_room(bytes)) {
      out_of_memory(bytes);
    }
    run_graph(step);
  }
}

}  // namespace lorafuse
