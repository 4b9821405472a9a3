// Max and average pooling. The gradient finds a maximum again, and gives a tie to the first.
#pragma once
#include <cmath>

#include "canvas.h"
#include "moments.h"
#include "prefetch.h"

namespace cifar10_estimator {

// A kSize of zero stands for any size.
template <bool kMax, int kSize>
class Pooling {
 public:
  static constexpr float kBorder = kMax ? -INFINITY : 0;
  const CanvasLayout layout;

  explicit Pooling(const Layer& layer)
      : layout(layer, std::max<int64_t>(1, 4096 / layer.in.ImageSize()),
               (layer.out.rows - 1) * layer.stride + layer.size, (layer.out.columns - 1) * layer.stride + layer.size,
               false),
        layer_(layer) {}

  bool GradientNeedsInput() const { return kMax; }

  void Forward(const Canvas& input, Range images, float* z, Prefetch&) const {
    const Shape out = layer_.out;
    if (out.channels > layer_.in.channels) std::fill_n(z + images.begin * out.ImageSize(), images.Size() * out.ImageSize(), 0);
    EachWindow(images, [=, data = input.data](Window window, int64_t at, int64_t c, auto lanes) {
      lanes.Store(z + at + c, kMax ? window.Largest(data) : window.Mean(data));
    });
  }

  void Backward(const Canvas& input, Range images, const OutputGradient& dz, const Canvas* dinput, bool, Prefetch&) const {
    EachWindow(images, [&dz, data = input.data, to = dinput->data](Window window, int64_t at, int64_t c, auto lanes) {
      Vec left = dz[c].Read(at, lanes);
      const Vec largest = kMax ? window.Largest(data) : Vec{};
      window.Each([&](int64_t i) {
        const Vec claimed = kMax ? (Load(data + i) == largest ? left : Vec{}) : left * window.share;
        Store(to + i, Load(to + i) + claimed);
        if (kMax) left -= claimed;
      });
    });
  }

  void TakeKernelGradient(float*) const {}

 private:
  struct Window {
    int64_t corner, size, row_step;
    float share;

    template <class Visit>
    INLINE void Each(Visit visit) const {
      for (int64_t i = 0; i < (kSize ? kSize : size); ++i) {
        for (int64_t j = 0; j < (kSize ? kSize : size); ++j) visit(corner + i * row_step + j * kLanes);
      }
    }
    INLINE Vec Largest(const float* data) const {
      Vec largest = Vec{} + kBorder;
      Each([&](int64_t i) {
        const Vec value = Load(data + i);
        largest = value > largest || value != value ? value : largest;  // NaN passes through
      });
      return largest;
    }
    INLINE Vec Mean(const float* data) const {
      Vec sum = {};
      Each([&](int64_t i) { sum += Load(data + i); });
      return sum * share;
    }
  };

  // Calls visit(window, its pixel's place in z, z's channel, lanes).
  template <class Visit>
  INLINE void EachWindow(Range images, const Visit visit) const {
    const Shape out = layer_.out;
    const int64_t size = layer_.size, stride = layer_.stride, zeros = (out.channels - layer_.in.channels) / 2;
    for (int64_t image = images.begin; image < images.end; ++image) {
      for (int64_t row = 0; row < out.rows; ++row) {
        const int64_t corner = (image - images.begin) * layout.image_step + row * stride * layout.row_step;
        EachPanel(layer_.in.channels, [&](int64_t c, auto lanes) {
          Window window{corner + c / kLanes * layout.panel_step, size, layout.row_step, 1.f / (size * size)};
          int64_t at = (image * out.rows + row) * out.columns * out.channels;
          for (int64_t column = 0; column < out.columns; ++column) {
            visit(window, at, zeros + c, lanes);
            window.corner += stride * kLanes, at += out.channels;
          }
        });
      }
    }
  }

  const Layer& layer_;
};

}  // namespace cifar10_estimator
