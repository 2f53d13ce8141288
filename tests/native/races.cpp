// Works the thread pool hard, for ThreadSanitizer. Tasks use plain memory, so any missing order
// between a job's tasks and its caller is reported.
#include <chrono>
#include <cstdio>
#include <random>
#include <thread>

#include "thread_pool.h"

namespace {

bool runs_each_task_once(reprise::ThreadPool& pool, int count) {
  std::vector<int> runs(count);
  pool.run(count, [&](int task) {
    ++runs[task];
    if (task % 7 == 3) std::this_thread::yield();  // So that others steal.
  });
  return runs == std::vector<int>(count, 1);
}

}  // namespace

int main() {
  std::mt19937 draw;
  for (int life = 0; life < 80; ++life) {
    reprise::ThreadPool pool(1 + life % 12);
    // Callers take turns, as the threads that load a model and step it do.
    for (int caller = 0; caller < life % 5; ++caller) {
      bool right = true;
      std::thread([&] {
        for (int job = 0; job < 60; ++job) {
          right &= runs_each_task_once(pool, int(draw() % 40));
          // Jobs find the workers busy, about to sleep, and asleep.
          if (draw() % 4 == 0) std::this_thread::sleep_for(std::chrono::microseconds(draw() % 600));
        }
      }).join();
      if (!right) return std::puts("A task was lost, or ran twice."), 1;
    }
  }
}
