#include "thread_pool.h"

#include <algorithm>
#include <chrono>
#include <system_error>
#include <thread>

namespace reprise {
namespace {

// Long enough to bridge the gap between two kernels; after it a worker sleeps.
constexpr auto kSpinTime = std::chrono::microseconds(300);
// Attention keeps its queries on the stack. By default macOS gives a thread 512 KiB, and musl 128.
constexpr size_t kStackBytes = 8 << 20;
// A worker steals from only so many, or each job would move every share's line to every core.
constexpr int kNeighbours = 8;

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
  const auto start = [](void* self) -> void* {
    ThreadPool& pool = *static_cast<ThreadPool*>(self);
    pool.serve(++pool.started_);
    return nullptr;
  };
  workers_.reserve(threads);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  int error = pthread_attr_setstacksize(&attributes, kStackBytes);
  for (int thread = 1; thread < threads && !error; ++thread) {
    pthread_t worker;
    if (!(error = pthread_create(&worker, &attributes, start, this))) workers_.push_back(worker);
  }
  pthread_attr_destroy(&attributes);
  if (!error) return;
  stop();
  throw std::system_error(error, std::generic_category(), "cannot start a thread");
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  ++jobs_;
  jobs_.notify_all();
  for (const pthread_t worker : workers_) pthread_join(worker, nullptr);
}

std::byte* ThreadPool::scratch(size_t bytes) {
  scratch_.resize(std::max(scratch_.size(), bytes / sizeof(Line) + 1));
  return scratch_[0].bytes;
}

// Up to four rows take about as long as handing some of them over.
int ThreadPool::rows_in_task(int rows, int most) const {
  return rows <= 4 ? 4 : std::clamp((rows + threads() - 1) / threads(), 2, most);
}

void ThreadPool::rehearse(int count, const void* task, Call call) {
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < count; ++i) call(task, i);
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  rehearsal->emplace_back(count, taken.count());
}

void ThreadPool::dispatch(int count, const void* task, Call call) {
  if (rehearsal) return rehearse(count, task, call);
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
  // The caller looks at every share, so that none is left to a worker that sleeps.
  const int shares = thread ? std::min(threads(), 1 + kNeighbours) : threads();
  for (int step = 0; step < shares; ++step) {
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
