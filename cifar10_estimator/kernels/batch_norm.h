// Training-mode batch norm, the shortcut's addition and ReLU, in two passes over memory each way.
#pragma once
#include <algorithm>
#include <cmath>
#include <vector>

#include "simd.h"

namespace cifar10_estimator {

struct BatchNorm {
  int64_t pixels, channels;
  float epsilon;
  bool relu;
  const Workers& workers;

  // Per-channel means of the two terms that `terms(index, channel, first, second)` gives.
  template <class Terms>
  std::vector<double> Means(Terms terms) const {
    const int64_t width = channels, run = 64;  // float32 within a run of pixels, float64 across runs
    std::vector<std::vector<double>> parts(workers.parts);
    workers.run([&](int part) {
      const Terms local = terms;
      std::vector<double> sums(2 * width);
      const int64_t end = workers.Begin(part + 1, pixels);
      for (int64_t begin = workers.Begin(part, pixels); begin < end; begin += run) {
        const int64_t stop = std::min(begin + run, end);
        for (int64_t c = 0; c < width; c += kLanes) {
          Vec first = {}, second = {};
          for (int64_t p = begin; p < stop; ++p) local(p * width + c, c, first, second);
          for (int i = 0; i < kLanes; ++i) sums[c + i] += first[i], sums[width + c + i] += second[i];
        }
      }
      parts[part] = std::move(sums);
    });
    std::vector<double> means(2 * width);
    for (const auto& sums : parts) {
      for (int64_t c = 0; c < 2 * width; ++c) means[c] += sums[c] / pixels;
    }
    return means;
  }

  template <class Visit>
  void Each(Visit visit) const {
    workers.run([&](int part) {
      const Visit local = visit;
      const int64_t width = channels, end = workers.Begin(part + 1, pixels);
      for (int64_t p = workers.Begin(part, pixels); p < end; ++p) {
        for (int64_t c = 0; c < width; c += kLanes) local(p * width + c, c);
      }
    });
  }

  void Forward(const float* x, const float* scale, const float* offset, const float* shortcut, float* y,
               float* mean, float* variance) const {
    // Moments are taken about a rough mean, so that a large mean cannot cancel the variance away.
    const int64_t samples = std::min<int64_t>(pixels, 61);
    std::fill(mean, mean + channels, 0.f);
    for (int64_t s = 0; s < samples; ++s) {
      for (int64_t c = 0; c < channels; ++c) mean[c] += x[pixels * s / samples * channels + c] / samples;
    }
    const auto moments = Means([=](int64_t i, int64_t c, Vec& first, Vec& second) {
      const Vec centred = Load(x + i) - Load(mean + c);
      first += centred, second += centred * centred;
    });
    std::vector<float> gains(channels);
    for (int64_t c = 0; c < channels; ++c) {
      mean[c] += moments[c];
      variance[c] = std::max(moments[channels + c] - moments[c] * moments[c], 0.);
      gains[c] = scale[c] / std::sqrt(variance[c] + epsilon);
    }
    Each([=, gain = gains.data(), relu = relu](int64_t i, int64_t c) {
      Vec value = (Load(x + i) - Load(mean + c)) * Load(gain + c) + Load(offset + c);
      if (shortcut) value += Load(shortcut + i);
      Store(y + i, relu ? (value < 0 ? Vec{} : value) : value);  // in this order, NaN passes through
    });
  }

  // `dsum` is the gradient before the ReLU, which is also the shortcut's. It may share dy's memory.
  void Backward(const float* dy, const float* x, const float* y, const float* scale, const float* mean,
                const float* variance, float* dx, float* dscale, float* doffset, float* dsum) const {
    const auto means = Means([=, relu = relu](int64_t i, int64_t c, Vec& first, Vec& second) {
      const Vec passed = relu ? (Load(y + i) > 0 ? Load(dy + i) : Vec{}) : Load(dy + i);
      Store(dsum + i, passed);
      first += passed, second += passed * (Load(x + i) - Load(mean + c));
    });
    std::vector<float> gains(channels), shifts(channels), slopes(channels);
    for (int64_t c = 0; c < channels; ++c) {
      const double inverse = 1 / std::sqrt(double(variance[c]) + epsilon);
      doffset[c] = means[c] * pixels;
      dscale[c] = means[channels + c] * inverse * pixels;
      gains[c] = scale[c] * inverse, shifts[c] = means[c], slopes[c] = means[channels + c] * inverse * inverse;
    }
    Each([=, gain = gains.data(), shift = shifts.data(), slope = slopes.data()](int64_t i, int64_t c) {
      const Vec centred = Load(x + i) - Load(mean + c);
      Store(dx + i, Load(gain + c) * (Load(dsum + i) - Load(shift + c) - centred * Load(slope + c)));
    });
  }
};

}  // namespace cifar10_estimator
