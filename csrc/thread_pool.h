// The thread pool that every kernel splits its work over.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace reprise {

// Each thread starts on its own run of consecutive tasks, which keeps its memory stream unbroken,
// and then steals from the far end of the others' runs. A job ends when its tasks are done, not
// when every thread has reported, so a sleeping or descheduled worker with no task delays nobody.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return static_cast<int>(shares_.size()); }

  // Calls `task(i)` for every i below `count`, on the caller's thread too. One job at a time.
  template <class Task>
  void run(int count, const Task& task) {
    dispatch(count, &task, [](const void* t, int i) { (*static_cast<const Task*>(t))(i); });
  }

 private:
  using Call = void (*)(const void*, int);

  struct alignas(8) Range {
    int32_t begin = 0, end = 0;
  };
  struct alignas(64) Share {
    std::atomic<Range> unclaimed;
  };

  void dispatch(int count, const void* task, Call call);
  void work(int thread);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  // Read only by a thread that holds an unfinished task, so never while the next job is set up.
  const void* task_ = nullptr;
  Call call_ = nullptr;
  alignas(64) std::atomic<int> unfinished_ = 0;
  alignas(64) std::atomic<uint32_t> jobs_ = 0;
  std::atomic<bool> stopping_ = false;
};

}  // namespace reprise
