// MLX's stock operations.
#include <algorithm>
#include <stdexcept>
#include <string>

#include "bridge.h"
#include "lorafuse/src/mlx/ffi.rs.h"
#include "mlx/ops.h"

namespace lorafuse {
namespace {

mx::Shape to_shape(Dims dims) { return mx::Shape(dims.data(), dims.data() + dims.size()); }

// In the order of `Element`.
constexpr mx::Dtype kDtypes[] = {mx::bool_,    mx::uint8,   mx::uint16,  mx::uint32,   mx::uint64,
                                 mx::int8,     mx::int16,   mx::int32,   mx::int64,    mx::float16,
                                 mx::bfloat16, mx::float32, mx::float64, mx::complex64};

mx::Dtype to_dtype(Element element) { return kDtypes[static_cast<size_t>(element)]; }

}  // namespace

Owned allocate(Dims shape, Element element) {
  // Every array starts here, or in `element_of` if it is the host program's.
  check_version();
  size_t bytes = mx::size_of(to_dtype(element));
  for (int32_t length : shape) {
    bytes *= static_cast<size_t>(length);
  }
  return own(new_array(bytes, to_shape(shape), to_dtype(element)));
}

Owned share(const Array& a) { return own(a); }

Owned adopt(const Array& a) {
  Array shared = a;
  if (shared.status() == Array::Status::unscheduled) {
    // Evaluation needs this thread to have its default streams.
    stream(false);
    compute(shared);
  }
  shared.wait();
  return shared.flags().row_contiguous ? own(std::move(shared)) : evaluate(shared, false);
}

Owned evaluate(const Array& a, bool gpu) {
  // Results of operations on a transposed array stay column-major unless asked otherwise.
  Array result = mx::contiguous(a, false, stream(gpu));
  compute(result);
  if (result.size() > 0 && !result.flags().row_contiguous) {
    throw std::runtime_error("the result is not in row-major order");
  }
  return own(std::move(result));
}

uint8_t* address(const Array& a) {
  return a.size() == 0 ? nullptr : const_cast<uint8_t*>(a.data<uint8_t>());
}

Dims shape(const Array& a) { return Dims(a.shape().data(), a.shape().size()); }

Element element_of(const Array& a) {
  check_version();
  return static_cast<Element>(std::ranges::find(kDtypes, a.dtype()) - kDtypes);
}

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
  return own(mx::dequantize(codes, scales, offsets, group, bits, std::string(mode),
#if LORAFUSE_MLX_SINCE(31, 0)
                            /*global_scale=*/std::nullopt,
#endif
                            mx::float32, stream(false)));
}

}  // namespace lorafuse
