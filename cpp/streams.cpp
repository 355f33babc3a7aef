// Gives each thread a stream, and keeps our threads from using MLX's streams in ways that race.
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <vector>

#include "bridge.h"
#include "mlx/transforms.h"

namespace lorafuse {
namespace {

// Making a stream inserts into a table that MLX reads, with no lock, whenever it schedules work. So
// scheduling holds the streams shared, and making one holds them alone. Both pass the turnstile
// first, so that a steady flow of evaluations cannot keep a new thread waiting for ever.
class Gate {
 public:
  static auto schedule() { return get().enter<Scheduling>(); }
  static auto make_stream() { return get().enter<std::unique_lock<std::shared_mutex>>(); }

 private:
#if LORAFUSE_MLX_SINCE(31, 2)
  using Scheduling = std::shared_lock<std::shared_mutex>;
#else
  // All threads have the same default streams, so only one may schedule at a time.
  using Scheduling = std::unique_lock<std::shared_mutex>;
#endif

  // Never destroyed, as threads may end after static destructors have run.
  static Gate& get() {
    static Gate* gate = new Gate;
    return *gate;
  }

  template <typename Lock>
  Lock enter() {
    std::lock_guard turn(turnstile_);
    return Lock(streams_);
  }

  std::mutex turnstile_;
  std::shared_mutex streams_;
};

#if LORAFUSE_MLX_SINCE(32, 3)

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
      auto alone = Gate::make_stream();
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

#else

// These versions cannot tell whether the host program has chosen a default stream, so it is never
// replaced. MLX may make one when a thread first asks for it.
mx::Stream thread_stream(mx::Device device) {
  thread_local bool has_asked[2];
  if (bool& asked = has_asked[device == mx::Device::gpu]; !asked) {
    auto alone = Gate::make_stream();
    mx::default_stream(device);
    asked = true;
  }
  return mx::default_stream(device);
}

#endif

}  // namespace

mx::Stream stream(bool gpu) {
  // Evaluation also touches the default device's stream, whichever device computes.
  thread_stream(mx::default_device());
  return thread_stream(gpu ? mx::Device::gpu : mx::Device::cpu);
}

void run_graph(Array& array) {
  {
    auto shared = Gate::schedule();
    mx::async_eval(array);
  }
  // The wait is outside the gate, since an exchange with another process may never end.
  array.wait();
}

}  // namespace lorafuse
