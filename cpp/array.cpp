// MLX's stock operations.
#include <stdexcept>
#include <string>

#include "bridge.h"
#include "lorafuse/src/mlx/ffi.rs.h"
#include "mlx/ops.h"

namespace lorafuse {
namespace {

mx::Shape to_shape(Dims dims) { return mx::Shape(dims.data(), dims.data() + dims.size()); }

mx::Dtype to_dtype(Element element) {
  // In the order of `Element`.
  static constexpr mx::Dtype dtypes[] = {
      mx::bool_, mx::uint8, mx::uint16,  mx::uint32,   mx::uint64,  mx::int8,    mx::int16,
      mx::int32, mx::int64, mx::float16, mx::bfloat16, mx::float32, mx::float64, mx::complex64};
  return dtypes[static_cast<size_t>(element)];
}

}  // namespace

Owned allocate(Dims shape, Element element) {
  // Every array starts here.
  check_version();
  size_t bytes = mx::size_of(to_dtype(element));
  for (int32_t length : shape) {
    bytes *= static_cast<size_t>(length);
  }
  return own(Array(mx::allocator::malloc(bytes), to_shape(shape), to_dtype(element)));
}

Owned share(const Array& a) { return own(a); }

Owned evaluate(const Array& a, bool gpu) {
  // Results of operations on a transposed array stay column-major unless asked otherwise.
  Array result = mx::contiguous(a, false, stream(gpu));
  result.eval();
  if (result.size() > 0 && !result.flags().row_contiguous) {
    throw std::runtime_error("the result is not in row-major order");
  }
  return own(std::move(result));
}

uint8_t* address(const Array& a) {
  return a.size() == 0 ? nullptr : const_cast<uint8_t*>(a.data<uint8_t>());
}

Dims shape(const Array& a) { return Dims(a.shape().data(), a.shape().size()); }

Owned astype(const Array& a, Element element, bool gpu) {
  return own(mx::astype(a, to_dtype(element), stream(gpu)));
}

Owned reshape(const Array& a, Dims shape, bool gpu) {
  return own(mx::reshape(a, to_shape(shape), stream(gpu)));
}

Owned broadcast_to(const Array& a, Dims shape, bool gpu) {
  return own(mx::broadcast_to(a, to_shape(shape), stream(gpu)));
}

Owned transpose(const Array& a, Dims axes, bool gpu) {
  return own(mx::transpose(a, std::vector<int>(axes.begin(), axes.end()), stream(gpu)));
}

Owned slice(const Array& a, Dims start, Dims stop, bool gpu) {
  return own(mx::slice(a, to_shape(start), to_shape(stop), stream(gpu)));
}

Owned take(const Array& a, const Array& indices, bool gpu) {
  return own(mx::take(a, indices, 0, stream(gpu)));
}

Owned concatenate(const Array& a, const Array& b, int32_t axis, bool gpu) {
  return own(mx::concatenate({a, b}, axis, stream(gpu)));
}

Owned add(const Array& a, const Array& b, bool gpu) { return own(mx::add(a, b, stream(gpu))); }

Owned subtract(const Array& a, const Array& b, bool gpu) {
  return own(mx::subtract(a, b, stream(gpu)));
}

Owned multiply(const Array& a, const Array& b, bool gpu) {
  return own(mx::multiply(a, b, stream(gpu)));
}

Owned divide(const Array& a, const Array& b, bool gpu) {
  return own(mx::divide(a, b, stream(gpu)));
}

Owned matmul(const Array& a, const Array& b, bool gpu) {
  return own(mx::matmul(a, b, stream(gpu)));
}

Owned sqrt(const Array& a, bool gpu) { return own(mx::sqrt(a, stream(gpu))); }

Owned tanh(const Array& a, bool gpu) { return own(mx::tanh(a, stream(gpu))); }

Owned sum(const Array& a, int32_t axis, bool gpu) {
  return own(mx::sum(a, axis, true, stream(gpu)));
}

Owned argmax(const Array& a, int32_t axis, bool gpu) {
  return own(mx::argmax(a, axis, true, stream(gpu)));
}

Owned softmax(const Array& a, int32_t axis, bool gpu) {
  return own(mx::softmax(a, axis, true, stream(gpu)));
}

Owned dequantize(const Array& codes, const Array& scales, const Owned& biases, int32_t group,
                 int32_t bits, rust::Str mode) {
  const auto offsets = biases ? std::optional<Array>(*biases) : std::nullopt;
  return own(mx::dequantize(codes, scales, offsets, group, bits, std::string(mode), std::nullopt,
                            mx::float32, stream(false)));
}

}  // namespace lorafuse
