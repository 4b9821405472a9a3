// y = relu(batch_norm(x) + shortcut), on its way to a canvas, and its gradient on the way back.
#pragma once
#include <cmath>

#include "canvas.h"

namespace cifar10_estimator {

class Activation {
 public:
  // For each channel, the sums of the gradient before the ReLU, and of that times x less its mean.
  struct Sums {
    std::vector<double> plain, weighted;
    explicit Sums(int64_t channels) : plain(channels), weighted(channels) {}
  };

  explicit Activation(const Layer& layer)
      : layer_(layer), mean_(layer.in.channels), gain_(layer.in.channels), offset_(layer.in.channels) {
    std::fill(gain_.begin(), gain_.end(), 1);
    for (int64_t c = 0; layer.scale && c < layer.in.channels; ++c) {
      mean_[c] = layer.mean[c], gain_[c] = layer.scale[c] * Inverse(c), offset_[c] = layer.offset[c];
    }
  }

  void Forward(Range images, const Canvas& canvas, float* y) const {
    if (!layer_.Activates() && !y && canvas.pixel_step == layer_.in.channels) return Copy(images, canvas);
    const Vec floor = Vec{} + (layer_.relu ? 0 : -INFINITY);
    EachRow(images, canvas, [=](const Row row, auto lanes) {
      float* to = row.on_canvas;
      for (int64_t i = row.begin; i < row.end; i += row.step, to += row.canvas_step) {
        Vec value = row.Sum(lanes.Load(row.x + i) - row.mean, i, lanes);
        value = Max(floor, value);
        lanes.Store(to, value);
        if (y) lanes.Store(y + i, value);
      }
    });
  }

  // y's gradient is that on the canvas, which is cleared, plus `dy`.
  void Backward(Range images, const Canvas& canvas, const float* dy, float* dx, float* dshortcut, Sums& sums) const {
    PerChannel plain(layer_.in.channels), weighted(layer_.in.channels);
    EachRow(images, canvas, [=, &plain, &weighted, relu = layer_.relu](const Row row, auto lanes) {
      Vec row_plain = {}, row_weighted = {};
      float* from = row.on_canvas;
      for (int64_t i = row.begin; i < row.end; i += row.step, from += row.canvas_step) {
        const Vec centred = lanes.Load(row.x + i) - row.mean;
        Vec gradient = lanes.Load(from);
        lanes.Store(from, Vec{});
        if (dy) gradient += lanes.Load(dy + i);
        if (relu) gradient = row.Sum(centred, i, lanes) > 0 ? gradient : Vec{};
        row_plain += gradient, row_weighted += gradient * centred;
        if (dshortcut) lanes.Store(dshortcut + i, gradient);
        if (dx) lanes.Store(dx + i, gradient * row.gain);
      }
      plain.Add(row.channel, row_plain), weighted.Add(row.channel, row_weighted);
    });
    for (int64_t c = 0; c < layer_.in.channels; ++c) sums.plain[c] += plain[c], sums.weighted[c] += weighted[c];
  }

  void NormGradients(const std::vector<Sums>& parts, const InputGradients& wanted) const {
    for (int64_t c = 0; c < layer_.in.channels; ++c) {
      double plain = 0, weighted = 0;
      for (const Sums& sums : parts) plain += sums.plain[c], weighted += sums.weighted[c];
      const double inverse = Inverse(c);
      wanted.doffset[c] = plain, wanted.dscale[c] = weighted * inverse;
      wanted.dmean[c] = -plain * gain_[c], wanted.dvariance[c] = -weighted * gain_[c] * inverse * inverse / 2;
    }
  }

 private:
  // One panel of one row of pixels.
  struct Row {
    const float *x, *shortcut;
    float* on_canvas;
    int64_t channel, begin, end, step, canvas_step;
    Vec mean, gain, offset;

    template <class Lanes>
    INLINE Vec Sum(Vec centred, int64_t i, Lanes lanes) const {
      const Vec normalised = centred * gain + offset;
      return shortcut ? normalised + lanes.Load(shortcut + i) : normalised;
    }
  };

  void Copy(Range images, const Canvas& canvas) const {
    const int64_t rows = layer_.in.rows, length = layer_.in.columns * layer_.in.channels;
    for (int64_t row = 0; row < images.Size() * rows; ++row) {
      std::copy_n(layer_.x + (images.begin * rows + row) * length, length, canvas.Row(row / rows, row % rows, 0));
    }
  }

  double Inverse(int64_t c) const { return 1 / std::sqrt(double(layer_.variance[c]) + layer_.epsilon); }

  template <class Visit>
  INLINE void EachRow(Range images, const Canvas& canvas, const Visit visit) const {
    const Shape in = layer_.in;
    const int64_t length = in.columns * in.channels;
    for (int64_t image = images.begin; image < images.end; ++image) {
      for (int64_t row = 0; row < in.rows; ++row) {
        const int64_t begin = (image * in.rows + row) * length;
        EachPanel(in.channels, [&](int64_t c, auto lanes) {
          visit(Row{layer_.x, layer_.shortcut, canvas.Row(image - images.begin, row, c), c, begin + c, begin + length,
                    in.channels, canvas.pixel_step, mean_.Panel(c), gain_.Panel(c), offset_.Panel(c)}, lanes);
        });
      }
    }
  }

  const Layer& layer_;
  PerChannel mean_, gain_, offset_;
};

}  // namespace cifar10_estimator
