// The mean and variance of each of z's channels, and what their gradients add to z's.
#pragma once
#include "layer.h"
#include "simd.h"

namespace cifar10_estimator {

class Moments {
 public:
  explicit Moments(Shape shape) : shape_(shape), sums_(shape.channels), squares_(shape.channels) {}

  void Add(const float* z, Range images) {
    const int64_t channels = shape_.channels, pixels = images.Size() * shape_.Pixels();
    z += images.begin * shape_.ImageSize();
    // Float32 sums are taken about a rough mean, so that a large mean cannot cancel the variance away.
    PerChannel rough(channels), sums(channels), squares(channels);
    const int64_t samples = std::min<int64_t>(pixels, 13), run = 64;
    for (int64_t s = 0; s < samples; ++s) {
      const float* pixel = z + pixels * s / samples * channels;
      EachPanel(channels, [&](int64_t c, auto lanes) { rough.Add(c, lanes.Load(pixel + c) * (1.f / samples)); });
    }
    for (int64_t begin = 0; begin < pixels; begin += run) {
      EachPanel(channels, [&](int64_t c, auto lanes) {
        Vec centre = rough.Panel(c), sum = {}, square = {};
        for (int64_t p = begin; p < std::min(begin + run, pixels); ++p) {
          const Vec centred = lanes.Load(z + p * channels + c) - centre;
          sum += centred, square += centred * centred;
        }
        sums.Add(c, sum), squares.Add(c, square);
      });
    }
    for (int64_t c = 0; c < channels; ++c) {
      const double centre = rough[c];
      sums_[c] += sums[c] + centre * pixels;
      squares_[c] += squares[c] + centre * (2. * sums[c] + centre * pixels);
    }
  }

  static void Join(const std::vector<Moments>& parts, float* mean, float* variance) {
    const Shape shape = parts[0].shape_;
    const double pixels = shape.images * shape.Pixels();
    for (int64_t c = 0; c < shape.channels; ++c) {
      double first = 0, second = 0;
      for (const Moments& part : parts) first += part.sums_[c] / pixels, second += part.squares_[c] / pixels;
      mean[c] = first, variance[c] = std::max(second - first * first, 0.);
    }
  }

 private:
  Shape shape_;
  std::vector<double> sums_, squares_;
};

// z's whole gradient, worked out as it is read.
class OutputGradient {
 public:
  struct Panel {
    const float *dz, *z;
    Vec mean, shift, slope;

    template <class Lanes>
    INLINE Vec Read(int64_t i, Lanes lanes) const {
      return (lanes.Load(z + i) - mean) * slope + shift + lanes.Load(dz + i);
    }
  };

  OutputGradient(Shape shape, const OutputGradients& given)
      : dz_(given.dz), z_(given.z), mean_(shape.channels), shift_(shape.channels), slope_(shape.channels) {
    const double pixels = shape.images * shape.Pixels();
    for (int64_t c = 0; z_ && c < shape.channels; ++c) {
      mean_[c] = given.mean[c], shift_[c] = given.dmean[c] / pixels, slope_[c] = 2 * given.dvariance[c] / pixels;
    }
  }

  // Where the moments have no gradient the slope is zero, and dz stands in for z. That is faster than a branch.
  INLINE Panel operator[](int64_t c) const {
    return {dz_ + c, (z_ ? z_ : dz_) + c, mean_.Panel(c), shift_.Panel(c), slope_.Panel(c)};
  }

 private:
  const float *dz_, *z_;
  PerChannel mean_, shift_, slope_;
};

}  // namespace cifar10_estimator
