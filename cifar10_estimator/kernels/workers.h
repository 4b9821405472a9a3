// How the kernels ask for threads.
#pragma once
#include <algorithm>
#include <cstdint>
#include <functional>

namespace cifar10_estimator {

struct Range {
  int64_t begin, end;
  int64_t Size() const { return end - begin; }
  Range Times(int64_t factor) const { return {begin * factor, end * factor}; }
  Range Share(int64_t part, int64_t parts) const {
    return {begin + Size() * part / parts, begin + Size() * (part + 1) / parts};
  }

  // Calls visit(a piece of at most `size`) for each in turn.
  template <class Visit>
  void EachPiece(int64_t size, Visit visit) const {
    for (int64_t first = begin; first < end; first += size) visit(Range{first, std::min(first + size, end)});
  }
};

// run(parts, work) calls work(part) for each part, on whichever thread is free. Each part keeps sums of its own, so
// that they never depend on the threads' timing.
struct Workers {
  int threads;
  std::function<void(int, const std::function<void(int)>&)> run;

  // Calls work(a share of `total`) once for each thread.
  template <class Work>
  void Share(int64_t total, Work work) const {
    run(threads, [&](int part) { work(Range{0, total}.Share(part, threads)); });
  }
};

}  // namespace cifar10_estimator
