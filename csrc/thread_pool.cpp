#include "thread_pool.h"

#include <chrono>

namespace reprise {
namespace {

// Long enough to bridge the gap between two kernels; after it a worker sleeps.
constexpr auto kSpinTime = std::chrono::microseconds(300);

// Waits a moment, and lets any other thread that wants this core have it.
void relax() {
  for (int i = 0; i < 16; ++i) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  std::this_thread::yield();
}

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back(&ThreadPool::serve, this, thread);
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  ++jobs_;
  jobs_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::dispatch(int count, const void* task, Call call) {
  if (count == 1) return call(task, 0);
  task_ = task;
  call_ = call;
  unfinished_ = count;
  const auto boundary = [&](int64_t thread) { return int32_t(count * thread / threads()); };
  for (int thread = 0; thread < threads(); ++thread) {
    shares_[thread].unclaimed = Range{boundary(thread), boundary(thread + 1)};
  }
  ++jobs_;
  jobs_.notify_all();
  work(0);
  while (unfinished_ > 0) relax();
}

void ThreadPool::work(int thread) {
  int done = 0;
  for (int step = 0; step < threads(); ++step) {
    std::atomic<Range>& unclaimed = shares_[(thread + step) % threads()].unclaimed;
    const bool own = step == 0;
    for (Range range = unclaimed; range.begin < range.end;) {
      const Range rest{range.begin + own, range.end - !own};
      if (!unclaimed.compare_exchange_weak(range, rest)) continue;
      call_(task_, own ? range.begin : rest.end);
      ++done;
      range = unclaimed;
    }
  }
  if (done) unfinished_ -= done;
}

void ThreadPool::serve(int thread) {
  for (uint32_t seen = jobs_; !stopping_; seen = jobs_) {
    work(thread);
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (jobs_ == seen && std::chrono::steady_clock::now() < deadline) relax();
    jobs_.wait(seen);
  }
}

}  // namespace reprise
