// Max and average pooling. The gradient finds a maximum again, and gives a tie to the first.
#pragma once
#include <cmath>

#include "canvas.h"
#include "kernel.h"
#include "moments.h"

namespace cifar10_estimator {

// A kSize of zero stands for any size.
template <bool kMax, int kSize>
class Pooling {
 public:
  static constexpr float kBorder = kMax ? -INFINITY : 0;
  static constexpr bool kGradientNeedsInput = kMax;
  const CanvasLayout layout;
  NoKernel kernel;

  explicit Pooling(const Layer& layer)
      : layout(layer, {1, 1}, Ceil(1024, layer.in.channels), layer.in.images, false), layer_(layer) {}

  void Forward(const Canvas& input, Group group, Number* z, Prefetch& prefetch) const {
    const Range own = group.OutputPixels(layer_.out).Times(layer_.out.channels);
    if (layer_.out.channels > layer_.in.channels) std::fill(z + own.begin, z + own.end, Number{});
    EachWindow(group, prefetch, [=, data = input.data](Window window, int64_t at, int64_t c, auto lanes) {
      lanes.Store(z + at + c, kMax ? window.Largest(data) : window.Mean(data));
    });
  }

  void Backward(const Canvas* input, Group group, const OutputGradient& dz, const Canvas* dinput, bool,
                Prefetch& prefetch) const {
    const float* const data = kMax ? input->data : nullptr;
    EachWindow(group, prefetch, [&dz, data, to = dinput->data](Window window, int64_t at, int64_t c, auto lanes) {
      Vec left = dz[c].Read(at, lanes);
      const Vec largest = kMax ? window.Largest(data) : Vec{};
      window.Each([&](int64_t i) {
        const Vec claimed = kMax ? (Load(data + i) == largest ? left : Vec{}) : left * window.share;
        Store(to + i, Load(to + i) + claimed);
        if (kMax) left -= claimed;
      });
    });
  }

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
  INLINE void EachWindow(Group group, Prefetch& prefetch, const Visit visit) const {
    const Shape out = layer_.out;
    const int64_t size = layer_.size, stride = layer_.stride, zeros = (out.channels - layer_.in.channels) / 2;
    prefetch.SpreadOver(group.OutputPixels(out).Size() * Ceil(layer_.in.channels, kLanes));
    for (int64_t image = group.images.begin; image < group.images.end; ++image) {
      for (int64_t row = group.rows.begin; row < group.rows.end; ++row) {
        const int64_t corner =
            (image - group.images.begin) * layout.image_step + (row - group.rows.begin) * stride * layout.row_step;
        EachPanel(layer_.in.channels, [&](int64_t c, auto lanes) {
          Window window{corner + c / kLanes * layout.panel_step, size, layout.row_step, 1.f / (size * size)};
          int64_t at = (image * out.rows + row) * out.columns * out.channels;
          for (int64_t column = 0; column < out.columns; ++column) {
            prefetch.Advance(1);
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
