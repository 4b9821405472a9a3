// Shares a layer's parts among threads that stay awake from one layer to the next.
//
// A thread that sleeps is often woken on the core that is already busy, and waits there for milliseconds. So ours look
// for more work for a while before they sleep, as OpenMP's do. TensorFlow's could not, as its other ops need them.
#pragma once
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <thread>

namespace cifar10_estimator {

// It must never be destroyed, as its threads never end.
class Crew {
 public:
  // Calls work(part) for each part, on this thread and on `threads` - 1 others.
  void Run(int parts, int threads, const std::function<void(int)>& work) {
    Job job{work, parts};
    Lock lock(mutex_);
    // A new thread inherits this one's treatment of denormal numbers.
    for (; helpers_ < threads - 1; ++helpers_) std::thread([this] { Help(); }).detach();
    open_.push_back(&job), has_work_ = awake_ = true;
    for (int i = 1; i < threads; ++i) opened_.notify_one();
    while (job.taken < parts) DoPart(job, lock);
    Await(finished_, lock, [&] { return job.done == parts; });
  }

  bool IsAwake() const { return awake_; }

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Job {
    const std::function<void(int)>& work;
    const int parts;
    int taken = 0;
    std::atomic<int> done = 0;
  };

  static constexpr std::chrono::milliseconds kPatience{10};

  // Until it sleeps, it offers the core to any thread that has work.
  template <class Ready>
  void Await(std::condition_variable& signal, Lock& lock, Ready ready) {
    lock.unlock();
    const auto end = std::chrono::steady_clock::now() + kPatience;
    while (!(ready() && lock.try_lock())) {
      if (std::chrono::steady_clock::now() > end) return awake_ = false, lock.lock(), signal.wait(lock, ready);
      std::this_thread::yield();
    }
  }

  void DoPart(Job& job, Lock& lock) {
    const int part = job.taken++;
    if (job.taken == job.parts) open_.remove(&job), has_work_ = !open_.empty();
    lock.unlock();
    job.work(part);
    lock.lock();
    if (++job.done == job.parts) finished_.notify_all();
  }

  void Help() {
    for (Lock lock(mutex_);; Await(opened_, lock, [this] { return has_work_.load(); })) {
      while (has_work_) DoPart(*open_.front(), lock);
    }
  }

  std::mutex mutex_;
  std::condition_variable opened_, finished_;
  std::list<Job*> open_;  // those with parts that no thread has taken
  std::atomic<bool> has_work_ = false, awake_ = false;
  int helpers_ = 0;
};

}  // namespace cifar10_estimator
