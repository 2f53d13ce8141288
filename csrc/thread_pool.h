// The thread pool that every kernel splits its work over.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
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

  // Calls `body(row)` for every row, with at most `most` of them to a task.
  template <class Body>
  void for_each_row(int rows, int most, const Body& body) {
    const int size = rows_in_task(rows, most);
    run((rows + size - 1) / size, [&](int task) {
      for (int row = task * size; row < rows && row < (task + 1) * size; ++row) body(row);
    });
  }

  // Memory that a kernel's jobs share, aligned to 64 bytes. It lasts until the next call.
  std::byte* scratch(size_t bytes);

  // While this is set, the caller runs each job alone and notes its tasks and their seconds. That
  // shows how a step would divide among more threads than the machine has cores.
  std::optional<std::vector<std::pair<int, double>>> rehearsal;

 private:
  using Call = void (*)(const void*, int);

  struct alignas(8) Range {
    int32_t begin = 0, end = 0;
  };
  struct alignas(64) Share {
    std::atomic<Range> unclaimed;
  };
  struct alignas(64) Line {
    std::byte bytes[64];
  };

  int rows_in_task(int rows, int most) const;
  void rehearse(int count, const void* task, Call call);
  void dispatch(int count, const void* task, Call call);
  void work(int thread);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<pthread_t> workers_;
  std::atomic<int> started_ = 0;  // Each worker takes its number from this.
  std::vector<Line> scratch_;
  // Read only by a thread that holds an unfinished task, so never while the next job is set up.
  const void* task_ = nullptr;
  Call call_ = nullptr;
  alignas(64) std::atomic<int> unfinished_ = 0;
  alignas(64) std::atomic<uint32_t> jobs_ = 0;
  std::atomic<bool> stopping_ = false;
};

}  // namespace reprise
