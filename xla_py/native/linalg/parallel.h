// Spreads a batch over XLA's threads.

#ifndef XLA_PY_NATIVE_LINALG_PARALLEL_H_
#define XLA_PY_NATIVE_LINALG_PARALLEL_H_

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <stdexcept>

#include "job.h"
#include "xla/ffi/api/ffi.h"

namespace xla_py::linalg {

// Calls work(0) to work(count - 1), and throws the message of any that threw. The caller takes
// pieces too and waits only for those that have begun, so a pool with no free thread cannot block.
inline void ParallelFor(xla::ffi::ThreadPool& pool, Index count, std::function<void(Index)> work) {
  struct State {
    std::function<void(Index)> work;
    std::atomic<Index> next{0};
    std::mutex mutex;
    std::condition_variable changed;
    Index done = 0;
    // Not an exception_ptr, which needs a newer C++ library than manylinux_2_28 has.
    char error[256] = "";
  };
  const auto state = std::make_shared<State>();
  state->work = std::move(work);
  const auto drain = [state, count] {
    for (Index piece; (piece = state->next++) < count;) {
      try {
        state->work(piece);
      } catch (const std::exception& error) {
        const std::lock_guard lock(state->mutex);
        std::snprintf(state->error, sizeof state->error, "%s", *error.what() ? error.what() : "?");
      }
      const std::lock_guard lock(state->mutex);
      if (++state->done == count) state->changed.notify_one();
    }
  };
  for (Index helper = 1; helper < std::min(count, pool.num_threads()); ++helper) {
    pool.Schedule(std::function<void()>(drain));
  }
  drain();
  std::unique_lock lock(state->mutex);
  state->changed.wait(lock, [&] { return state->done == count; });
  if (*state->error) throw std::runtime_error(state->error);
}

// Holds OpenBLAS to one thread, where more would only spin and fight XLA's for the cores.
// The setting is the whole process's, so the last holder restores it.
class OneBlasThread {
 public:
  // Null if the LAPACK is not OpenBLAS.
  static inline int (*get)() = nullptr;
  static inline void (*set)(int) = nullptr;

  OneBlasThread() {
    const std::lock_guard lock(mutex_);
    if (holders_++ > 0) return;
    saved_ = get();
    set(1);
  }
  OneBlasThread(const OneBlasThread&) = delete;
  ~OneBlasThread() {
    const std::lock_guard lock(mutex_);
    if (--holders_ == 0) set(saved_);
  }

 private:
  static inline std::mutex mutex_;
  static inline int holders_ = 0, saved_ = 0;
};

}  // namespace xla_py::linalg

#endif  // XLA_PY_NATIVE_LINALG_PARALLEL_H_
