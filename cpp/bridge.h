// What Rust may call. Each function forwards to one MLX operation or runs one of our kernels;
// the checks that MLX lacks are made on the Rust side.
#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <system_error>

#include "mlx/array.h"
#include "mlx/distributed/distributed.h"
#include "mlx/stream.h"
#include "rust/cxx.h"
#include "version.h"

namespace rust::behavior {

// cxx's own handler lets anything but a std::exception end the process.
template <typename Try, typename Fail>
static void trycatch(Try&& body, Fail&& fail) noexcept try {
  body();
} catch (const std::system_error& error) {
  fail(error.code() == std::errc::resource_unavailable_try_again
           ? "cannot start a thread; use fewer, or raise `ulimit -u` and `ulimit -v`"
           : error.what());
} catch (const std::exception& error) {
  fail(error.what());
} catch (...) {
  fail("an exception of unknown type");
}

}  // namespace rust::behavior

namespace lorafuse {

namespace mx = mlx::core;

using Array = mx::array;
using Group = mx::distributed::Group;
using Owned = std::unique_ptr<Array>;
using Floats = rust::Slice<const float>;
using Doubles = rust::Slice<const double>;
using Dims = rust::Slice<const int32_t>;

// Defined in src/mlx/ffi.rs.
enum class Element : uint8_t;
enum class InstructionSet : uint8_t;
enum class Decomposition : uint8_t;
struct BlockSpec;
struct Operands;
struct CellSpec;
struct ChangeSpec;
struct ProductSpec;
struct Sums;

inline Owned own(Array array) { return std::make_unique<Array>(std::move(array)); }

// The calling thread's stream on the CPU or the GPU.
mx::Stream stream(bool gpu);

// Has MLX evaluate an array. Every evaluation goes through this, so that none overlaps the making
// of a stream.
void run_graph(Array& array);

// Evaluates an array, and throws if there is not the memory for it.
void compute(Array& array);

// An array of `bytes` bytes that are not set yet. Throws if there is not the memory for it.
Array new_array(size_t bytes, mx::Shape shape, mx::Dtype dtype);

// Throws unless the library is the one whose headers were compiled against.
void check_version();

// runtime.cpp
rust::String version();
bool has_gpu();
void clear_cache();
void set_cache_limit(size_t bytes);

// array.cpp
Owned allocate(Dims shape, Element element);
Owned share(const Array& a);
Owned adopt(const Array& a);
Owned evaluate(const Array& a, bool gpu);
uint8_t* address(const Array& a);
Dims shape(const Array& a);
Element element_of(const Array& a);
Owned astype(const Array& a, Element element, bool gpu);
Owned reshape(const Array& a, Dims shape, bool gpu);
Owned broadcast_to(const Array& a, Dims shape, bool gpu);
Owned transpose(const Array& a, Dims axes, bool gpu);
Owned slice(const Array& a, Dims start, Dims stop, bool gpu);
Owned take(const Array& a, const Array& indices, bool gpu);
Owned concatenate(const Array& a, const Array& b, int32_t axis, bool gpu);
Owned add(const Array& a, const Array& b, bool gpu);
Owned subtract(const Array& a, const Array& b, bool gpu);
Owned multiply(const Array& a, const Array& b, bool gpu);
Owned divide(const Array& a, const Array& b, bool gpu);
Owned matmul(const Array& a, const Array& b, bool gpu);
Owned sqrt(const Array& a, bool gpu);
Owned tanh(const Array& a, bool gpu);
Owned sum(const Array& a, int32_t axis, bool gpu);
Owned argmax(const Array& a, int32_t axis, bool gpu);
Owned softmax(const Array& a, int32_t axis, bool gpu);
Owned dequantize(const Array& codes, const Array& scales, const Owned& biases, int32_t group,
                 int32_t bits, rust::Str mode);

// linalg.cpp
void decompose(const Array& a, Decomposition kind, rust::Slice<double> factors);

// distributed.cpp
std::unique_ptr<Group> join(rust::Str backend);
int32_t group_rank(const Group& group);
int32_t group_size(const Group& group);
Owned all_gather(const Group& group, const Array& a);
void send(const Group& group, const Array& a, int32_t to);
Owned recv_like(const Group& group, const Array& a, int32_t from);
void exit_now(int32_t code);

// block.cpp
bool can_run(InstructionSet set);
Owned fuse(Owned block, const BlockSpec& spec, const Operands& operands, size_t bytes, Sums& sums);
Owned square_sums(const Array& block, const BlockSpec& spec, const Operands& operands,
                  bool by_column);
void decode_cells(const CellSpec& spec, rust::Slice<const uint8_t> codes,
                  rust::Slice<float> values);
void widen_ranges(const CellSpec& spec, Floats values, rust::Slice<float> lows,
                  rust::Slice<float> highs);
Sums round_cells(const CellSpec& spec, const ChangeSpec& change, rust::Slice<uint8_t> codes);
void add_float_product(const ProductSpec& spec, Floats left, Floats right, rust::Slice<float> out);
void add_double_product(const ProductSpec& spec, Doubles left, Doubles right,
                        rust::Slice<double> out);

}  // namespace lorafuse
