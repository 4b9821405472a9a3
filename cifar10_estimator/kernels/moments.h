// The mean and variance of each of z's channels, and what their gradients add to z's.
#pragma once
#include "layer.h"
#include "simd.h"

namespace cifar10_estimator {

// Calls visit(some pixels, a panel's first channel, its lanes), so that a cache line is used up while it lasts.
template <class Visit>
INLINE void EachRun(Range pixels, int64_t channels, Visit visit) {
  pixels.EachPiece(channels * sizeof(Number) > 256 ? 8 : 64, [&](Range run) {
    EachPanel(channels, [&](int64_t c, auto lanes) { visit(run, c, lanes); });
  });
}

class Moments {
 public:
  explicit Moments(int64_t channels) : channels_(channels), centre_(channels), sums_(channels), squares_(channels) {}

  __attribute__((noinline, flatten)) void Add(const Number* z, Range pixels) {
    const int64_t channels = channels_, samples = count_ ? 0 : std::min<int64_t>(pixels.Size(), 13);
    // The sums are taken about a rough mean, so that a large mean cannot cancel the variance away.
    for (int64_t s = 0; s < samples; ++s) {
      const Number* pixel = z + pixels.Share(s, samples).begin * channels;
      EachPanel(channels, [&](int64_t c, auto lanes) { centre_.Add(c, lanes.Load(pixel + c) * (1.f / samples)); });
    }
    EachRun(pixels, channels, [&](Range run, int64_t c, auto lanes) {
      Vec centre = centre_.Panel(c), sum = {}, square = {};
      for (int64_t i = run.begin * channels + c; i < run.end * channels; i += channels) {
        const Vec centred = lanes.Load(z + i) - centre;
        sum += centred, square += centred * centred;
      }
      sums_.latest.Add(c, sum), squares_.latest.Add(c, square);
    });
    count_ += pixels.Size(), sums_.Settle(), squares_.Settle();
  }

  static void Join(const std::vector<Moments>& parts, float* mean, float* variance) {
    for (int64_t c = 0; c < parts[0].channels_; ++c) {
      double count = 0, sum = 0, squares = 0;
      for (const Moments& part : parts) {
        const double centre = part.centre_[c], about = part.sums_.settled[c];
        count += part.count_, sum += about + centre * part.count_;
        squares += part.squares_.settled[c] + centre * (2 * about + centre * part.count_);
      }
      mean[c] = sum / count, variance[c] = std::max((squares - sum * sum / count) / count, 0.);
    }
  }

 private:
  int64_t channels_, count_ = 0;
  PerChannel centre_;
  ChannelSums sums_, squares_;
};

// z's whole gradient, worked out as it is read.
class OutputGradient {
 public:
  struct Panel {
    const Number *dz, *z;
    Vec mean, shift, slope;

    template <class Lanes>
    INLINE Vec Read(int64_t i, Lanes lanes) const {
      return (lanes.Load(z + i) - mean) * slope + shift + lanes.Load(dz + i);
    }
  };

  OutputGradient(Shape shape, const OutputGradients& given)
      : dz_(given.dz), z_(given.z), channels_(shape.channels), mean_(channels_, given.mean), shift_(channels_),
        slope_(channels_) {
    const double pixels = shape.images * shape.Pixels();
    for (int64_t c = 0; z_ && c < channels_; ++c) {
      shift_[c] = given.dmean[c] / pixels, slope_[c] = 2 * given.dvariance[c] / pixels;
    }
  }

  // Where the moments have no gradient the slope is zero, and dz stands in for z. That is faster than a branch.
  INLINE Panel operator[](int64_t c) const {
    return {dz_ + c, (z_ ? z_ : dz_) + c, mean_.Panel(c), shift_.Panel(c), slope_.Panel(c)};
  }

  __attribute__((noinline, flatten)) void AddTo(ChannelSums& sums, Range pixels) const {
    EachRun(pixels, channels_, [&, channels = channels_](Range run, int64_t c, auto lanes) {
      const Panel panel = (*this)[c];
      Vec sum = {};
      for (int64_t i = run.begin * channels; i < run.end * channels; i += channels) sum += panel.Read(i, lanes);
      sums.latest.Add(c, sum);
    });
    sums.Settle();
  }

 private:
  const Number *dz_, *z_;
  int64_t channels_;
  PerChannel mean_, shift_, slope_;
};

}  // namespace cifar10_estimator
