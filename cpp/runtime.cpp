// Process-wide matters: loading the right MLX, lending streams to threads, failed allocations.
#include <dlfcn.h>

#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "bridge.h"
#include "mlx/version.h"

static_assert(MLX_VERSION_MAJOR == 0 && MLX_VERSION_MINOR == 32 && MLX_VERSION_PATCH >= 5,
              "lorafuse needs MLX 0.32.5 or a later 0.32: point MLX_DIR at one, or unset it");

namespace lorafuse {
namespace {

// Keeps the locator library (see build/link.rs) from being dropped as unused.
const char* volatile linked_version = mx::version();

// MLX never ends the thread behind a stream, so a stream made for every short-lived thread would
// leak. A thread borrows one for its lifetime, and the next thread reuses it.
class Lease {
 public:
  explicit Lease(mx::Device device) : stream_(borrow(device)) { mx::set_default_stream(stream_); }
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;

  ~Lease() {
    std::lock_guard lock(pool().mutex);
    pool().idle[stream_.device == mx::Device::gpu].push_back(stream_);
  }

 private:
  struct Pool {
    std::mutex mutex;
    std::vector<mx::Stream> idle[2];
  };

  // Never destroyed, as threads may end after static destructors have run.
  static Pool& pool() {
    static Pool* pool = new Pool;
    return *pool;
  }

  static mx::Stream borrow(mx::Device device) {
    std::lock_guard lock(pool().mutex);
    auto& idle = pool().idle[device == mx::Device::gpu];
    if (idle.empty()) {
      return mx::new_thread_unsafe_stream(device);
    }
    mx::Stream stream = idle.back();
    idle.pop_back();
    return stream;
  }

  mx::Stream stream_;
};

// A thread on which the host program already uses MLX keeps the stream that it has.
mx::Stream thread_stream(mx::Device device) {
  thread_local std::optional<Lease> leases[2];
  if (!mx::peek_default_stream(device)) {
    leases[device == mx::Device::gpu].emplace(device);
  }
  return mx::default_stream(device);
}

}  // namespace

mx::Stream stream(bool gpu) {
  // Evaluation also touches the default device's stream, whichever device computes.
  thread_stream(mx::default_device());
  return thread_stream(gpu ? mx::Device::gpu : mx::Device::cpu);
}

void check_version() {
  static const std::string built = std::to_string(MLX_VERSION_MAJOR) + "." +
                                   std::to_string(MLX_VERSION_MINOR) + "." +
                                   std::to_string(MLX_VERSION_PATCH);
  static const std::string loaded = linked_version;
  // MLX's binary interface changes even between patch releases.
  if (loaded != built && !loaded.starts_with(built + ".dev")) {
    throw std::runtime_error("this program was built for version " + built +
                             ", and the library is now " + loaded + "; build it again");
  }
}

rust::String version() { return rust::String(linked_version); }

bool has_gpu() { return mx::is_available(mx::Device::gpu); }

}  // namespace lorafuse

#ifdef __linux__
namespace mlx::core::allocator {
namespace {

// MLX's CPU allocator returns null when memory runs out, and its callers then write through it.
class Throwing final : public Allocator {
 public:
  Buffer malloc(size_t size) override {
    Buffer buffer = real_.malloc(size);
    if (!buffer.ptr() && size > 0) {
      throw std::runtime_error("cannot allocate " + std::to_string(size) + " bytes");
    }
    return buffer;
  }
  void free(Buffer buffer) override { real_.free(buffer); }
  size_t size(Buffer buffer) const override { return real_.size(buffer); }
  Buffer make_buffer(void* data, size_t size) override { return real_.make_buffer(data, size); }
  void release(Buffer buffer) override { real_.release(buffer); }

 private:
  static Allocator& find_real() {
    void* function = dlsym(RTLD_NEXT, "_ZN3mlx4core9allocator9allocatorEv");
    if (!function) {
      throw std::runtime_error("the MLX library exports no allocator");
    }
    return reinterpret_cast<Allocator& (*)()>(function)();
  }

  Allocator& real_ = find_real();
};

}  // namespace

// Takes the place of the function in libmlx, for MLX's own calls too. Metal throws by itself.
Allocator& allocator() {
  static Throwing* throwing = new Throwing;
  return *throwing;
}

}  // namespace mlx::core::allocator
#endif
