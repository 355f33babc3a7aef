// The engine's own use of MLX. It knows nothing of lorafuse.
#pragma once

#include <memory>

#include "mlx/array.h"
#include "rust/cxx.h"

namespace engine {

using Array = mlx::core::array;

// Defined in mlx.rs.
struct Named;

rust::Vec<Named> load(rust::Str file);
void evaluate(const Array& array);
std::unique_ptr<Array> share(const Array& array);
size_t byte_len(const Array& array);
size_t address(const Array& array);
rust::Vec<float> values(const Array& array);

rust::String version();
size_t active_memory();
void choose_settings();
bool has_its_settings();

}  // namespace engine
