// 2×2 max pooling with stride 2 on even sizes. It keeps no workspace: the gradient finds the
// maximum again, and gives a tie to the first.
#pragma once
#include "simd.h"

namespace cifar10_estimator {

template <class Visit>
void EachWindow(Shape input, const Workers& workers, Visit visit) {
  workers.run([&](int part) {
    const Visit local = visit;
    const int64_t channels = input.channels, row_step = input.columns * channels;
    const int64_t rows = input.images * input.rows / 2, end = workers.Begin(part + 1, rows);
    for (int64_t row = workers.Begin(part, rows); row < end; ++row) {
      for (int64_t left = 0; left < row_step; left += 2 * channels) {
        for (int64_t c = 0; c < channels; c += kLanes) {
          const int64_t at = 2 * row * row_step + left + c;
          const int64_t window[4] = {at, at + channels, at + row_step, at + row_step + channels};
          local(window, (row * row_step + left) / 2 + c);
        }
      }
    }
  });
}

inline void MaxPool(Shape input, const float* x, float* y, const Workers& workers) {
  EachWindow(input, workers, [=](const int64_t* window, int64_t out) {
    Vec best = Load(x + window[0]);
    for (int i = 1; i < 4; ++i) best = Load(x + window[i]) > best ? Load(x + window[i]) : best;
    Store(y + out, best);
  });
}

inline void MaxPoolGradient(Shape input, const float* x, const float* y, const float* dy, float* dx,
                            const Workers& workers) {
  EachWindow(input, workers, [=](const int64_t* window, int64_t out) {
    const Vec best = Load(y + out);
    Vec unclaimed = Load(dy + out);
    for (int i = 0; i < 4; ++i) {
      const Vec claimed = Load(x + window[i]) == best ? unclaimed : Vec{};
      Store(dx + window[i], claimed);
      unclaimed -= claimed;
    }
  });
}

}  // namespace cifar10_estimator
