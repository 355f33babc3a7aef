// LAPACK's decompositions, which MLX links.
#include "mlx/linalg.h"

#include <cstring>
#include <stdexcept>
#include <vector>

#include "bridge.h"
#include "lorafuse/src/mlx/ffi.rs.h"

namespace lorafuse {
namespace {

std::vector<Array> factors_of(const Array& a, Decomposition kind) {
  if (kind == Decomposition::Svd) {
    return mx::linalg::svd(a, true, stream(false));
  }
  const auto [first, second] = kind == Decomposition::Qr ? mx::linalg::qr(a, stream(false))
                                                         : mx::linalg::eigh(a, "L", stream(false));
  return {first, second};
}

}  // namespace

void decompose(const Array& a, Decomposition kind, rust::Slice<double> factors) {
  size_t at = 0;
  for (const Array& factor : factors_of(a, kind)) {
    const Owned done = evaluate(factor, false);
    if (done->dtype() != mx::float64 || done->size() > factors.size() - at) {
      throw std::runtime_error("a decomposition has factors of an unexpected size");
    }
    std::memcpy(factors.data() + at, done->data<double>(), done->nbytes());
    at += done->size();
  }
}

}  // namespace lorafuse
