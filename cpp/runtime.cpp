// What concerns the MLX library as a whole: its version, its devices and its cache.
#include <cctype>
#include <stdexcept>
#include <string>
#include <string_view>

#include "bridge.h"
#include "mlx/memory.h"

namespace lorafuse {
namespace {

// Keeps the locator library (see build/link.rs) from being dropped as unused.
const char* volatile linked_version = mx::version();

}  // namespace

void check_version() {
  constexpr std::string_view built = LORAFUSE_MLX;
  const char* linked = linked_version;
  // MLX's binary interface changes even between patch releases. A development build adds a suffix.
  if (!std::string_view(linked).starts_with(built) || std::isdigit(linked[built.size()])) {
    throw std::runtime_error("lorafuse was compiled with the headers of version " LORAFUSE_MLX
                             ", and the library is version " +
                             std::string(linked) + "; build again with that library's headers");
  }
}

rust::String version() { return rust::String(linked_version); }

bool has_gpu() { return mx::is_available(mx::Device::gpu); }

void clear_cache() { mx::clear_cache(); }

void set_cache_limit(size_t bytes) { mx::set_cache_limit(bytes); }

}  // namespace lorafuse
