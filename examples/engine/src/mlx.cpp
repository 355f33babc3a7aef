#include "engine/src/mlx.h"

#include <algorithm>
#include <iterator>
#include <optional>
#include <string>

#include "engine/src/mlx.rs.h"
#include "mlx/io.h"
#include "mlx/memory.h"
#include "mlx/ops.h"
#include "mlx/version.h"

namespace mx = mlx::core;

namespace engine {
namespace {

constexpr size_t kMemoryLimit = 7654321098;
std::optional<mx::Stream> chosen;

}  // namespace

rust::Vec<Named> load(rust::Str file) {
  rust::Vec<Named> arrays;
  for (const auto& [name, array] : mx::load_safetensors(std::string(file)).first) {
    arrays.push_back({name, share(array)});
  }
  return arrays;
}

void evaluate(const Array& array) { Array(array).eval(); }

std::unique_ptr<Array> share(const Array& array) { return std::make_unique<Array>(array); }

size_t byte_len(const Array& array) { return array.nbytes(); }

size_t address(const Array& array) {
  evaluate(array);
  return reinterpret_cast<size_t>(array.data<char>());
}

rust::Vec<float> values(const Array& array) {
  const Array wide = mx::contiguous(mx::astype(array, mx::float32));
  evaluate(wide);
  rust::Vec<float> values;
  std::copy_n(wide.data<float>(), wide.size(), std::back_inserter(values));
  return values;
}

rust::String version() { return mx::version(); }

size_t active_memory() { return mx::get_active_memory(); }

void choose_settings() {
  chosen = mx::new_stream(mx::Device::cpu);
  mx::set_default_stream(*chosen);
  mx::set_memory_limit(kMemoryLimit);
}

bool has_its_settings() {
  return mx::default_stream(mx::Device::cpu) == *chosen && mx::get_memory_limit() == kMemoryLimit;
}

}  // namespace engine
