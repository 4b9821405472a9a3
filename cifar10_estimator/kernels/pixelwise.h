// Layers that need no window, and so no canvas. They take the batch as one list of pixels, a block at a time.
#pragma once
#include "activation.h"
#include "kernel.h"
#include "moments.h"

namespace cifar10_estimator {

// What a layer needs to take the gradient of a block on through its activation.
struct WayBack {
  const Activation& activation;
  const OutputGradient& dz;
  const Number* dy;
  const InputGradients& wanted;
  Activation::Sums& sums;

  void Take(Block block, View<float> view) const { activation.Backward<false>(block, view, dy, wanted, sums); }
};

class Pixelwise {
 protected:
  static constexpr int64_t kRow = 8;  // pixels. More of a wide layer's would push each other out of the cache

  // `prefetched` is the pixels of a block, if it is asked for during the products of the one before.
  explicit Pixelwise(const Layer& layer, int64_t prefetched = 0) : layer_(layer), prefetched_(prefetched) {}

  bool AsksAhead(int64_t channels) const { return !prefetched_ || !Prefetch::Takes(prefetched_ * channels); }

  // Calls visit(block, its view) for pieces that an Activation can take. `view` has the first of the `pixels`.
  template <class T, class Visit>
  void EachImage(Range pixels, Range channels, View<T> view, Visit visit) const {
    const int64_t size = layer_.gate ? layer_.in.Pixels() : pixels.end, row = layer_.in.channels > 64 ? kRow : 4 * kRow;
    view.row_step = row * view.pixel_step;
    while (pixels.Size()) {
      const Range own{pixels.begin, std::min(RoundUp(pixels.begin + 1, size), pixels.end)};
      visit(Block{own, channels, row, row == kRow && AsksAhead(layer_.in.channels)}, view);
      view.data += own.Size() * view.pixel_step, pixels.begin = own.end;
    }
  }

  static View<float> Floats(Matrix matrix) { return {matrix.data, kLanes, 0, matrix.panel_step}; }
  static View<Number> Numbers(Matrix matrix) {
    return {matrix.NumberAt(0, 0), kLanes * kPack, 0, matrix.panel_step * kPack};
  }

  template <class T>
  __attribute__((noinline, flatten)) void Read(const OutputGradient& dz, Range pixels, View<T> view) const {
    EachRun(pixels, layer_.out.channels, [&, channels = layer_.out.channels](Range run, int64_t c, auto lanes) {
      const auto panel = dz[c];
      if (AsksAhead(channels) && run.Size() == kRow && c % (kLine * kPack) == 0) {
        for (const Number* tensor : {panel.dz, panel.z}) AskFor(tensor, run.end * channels, channels, kRow);
      }
      T* to = view.Panel(c) + (run.begin - pixels.begin) * view.pixel_step;
      for (int64_t i = run.begin * channels; i < run.end * channels; i += channels, to += view.pixel_step) {
        Store(to, panel.Read(i, lanes));
      }
    });
  }

  Range AllChannels() const { return {0, layer_.in.channels}; }

  const Layer& layer_;
  const int64_t prefetched_;
};

// z = y.
class ActivationAlone : Pixelwise {
 public:
  const int64_t block = Ceil(4096, layer_.in.channels * kRow) * kRow;
  NoKernel kernel;

  explicit ActivationAlone(const Layer& layer) : Pixelwise(layer) {}

  void Forward(const Activation& activation, Range pixels, const Outputs& outputs, Prefetch&) const {
    if (layer_.OnlyMeasures() && outputs.z == layer_.x && !outputs.y) return;
    const View<Number> z{outputs.z + pixels.begin * layer_.in.channels, layer_.in.channels, 0, kLanes * kPack};
    EachImage(pixels, AllChannels(), z, [&](Block block, auto view) { activation.Forward(block, view, outputs.y); });
  }

  void Backward(const WayBack& back, Range pixels, bool, Prefetch&) const {
    const View<float> dz = Floats(Planes(Use::kInputGradient, 1, block, layer_.in.channels)[0]);
    Read(back.dz, pixels, dz);
    EachImage(pixels, AllChannels(), dz, [&](Block block, auto view) { back.Take(block, view); });
  }
};

// z = the mean of y over each image, which is a block.
class GlobalPool : Pixelwise {
 public:
  const int64_t block = layer_.in.Pixels();
  NoKernel kernel;

  explicit GlobalPool(const Layer& layer) : Pixelwise(layer) {}

  void Forward(const Activation& activation, Range image, const Outputs& outputs, Prefetch&) const {
    const int64_t channels = layer_.in.channels, at_once = Ceil(4096, channels * kRow) * kRow;
    const Matrix y = Planes(Use::kInput, 1, at_once, channels)[0];
    PerChannel sums(channels);
    image.EachPiece(at_once, [&](Range pixels) {
      EachImage(pixels, AllChannels(), Floats(y),
                [&](Block block, auto view) { activation.Forward(block, view, outputs.y); });
      for (int64_t c = 0; c < channels; c += kLanes) {
        Vec sum = {};
        for (int64_t row = 0; row < pixels.Size(); ++row) sum += Load(y.At(row, c));
        sums.Add(c, sum);
      }
    });
    Number* const z = outputs.z + image.begin / block * channels;
    EachPanel(channels, [&](int64_t c, auto lanes) { lanes.Store(z + c, sums.Panel(c) / float(block)); });
  }

  void Backward(const WayBack& back, Range image, bool, Prefetch&) const {
    PerChannel each(layer_.in.channels);
    EachPanel(layer_.in.channels, [&](int64_t c, auto lanes) {
      each.Add(c, back.dz[c].Read(image.begin / block * layer_.in.channels, lanes) / float(block));
    });
    EachImage(image, AllChannels(), View<float>{each.data(), 0, 0, kLanes},
              [&](Block block, auto view) { back.Take(block, view); });
  }
};

// A 1×1 convolution, which is a dense layer at each pixel or token.
class Dense : Pixelwise {
 public:
  static constexpr int64_t block = 128;
  Kernel<OnePlane> kernel;

  explicit Dense(const Layer& layer)
      : Pixelwise(layer, block),
        kernel(layer.kernel, layer.in.channels, layer.out.channels),
        bias_(kernel.filters, layer.bias) {}

  void Forward(const Activation& activation, Range pixels, const Outputs& outputs, Prefetch& prefetch) const {
    const int64_t count = pixels.Size(), depth = Words(kernel.depth);
    const Matrix y = Planes(Use::kInput, 1, block, depth)[0], sums = Planes(Use::kTiles, 1, block, kChunk)[0];
    for (int64_t row = 0; kernel.depth % kPack && row < count; ++row) *y.NumberAt(row, kernel.depth) = {};
    EachImage(pixels, AllChannels(), Numbers(y),
              [&](Block block, auto view) { activation.Forward(block, view, outputs.y); });
    prefetch.SpreadOver(count * depth * Ceil(kernel.filters, kLanes));
    EachChunk(kernel.filters, kChunk, [&](Range filters) {
      Product<false>{y, kernel[0].FromColumn(filters.begin), sums, count, depth, filters.Size(), false, prefetch,
                     kernel.IsLarge()}.Run();
      Write(sums, count, filters, outputs.z + pixels.begin * kernel.filters);
    });
  }

  void Backward(const WayBack& back, Range pixels, bool is_first, Prefetch& prefetch) const {
    const int64_t count = pixels.Size(), filters = kernel.filters;
    const bool to_kernel = back.wanted.dkernel, to_input = back.wanted.ReachInput();
    const Matrix dz = Planes(Use::kTileGradients, 1, block, Words(filters))[0];
    const Matrix y = Planes(Use::kTiles, 1, block, kChunk)[0];
    Read(back.dz, pixels, Numbers(dz));
    const Matrix dz_by_rows = to_kernel ? ByRows(dz, count, filters, Use::kRight) : dz;
    prefetch.SpreadOver(count * Words(kernel.depth) * Ceil(filters, kLanes) * (to_kernel + to_input));
    EachChunk(kernel.depth, kChunk, [&](Range channels) {
      const int64_t width = channels.Size();
      if (to_kernel) {
        EachImage(pixels, channels, Numbers(y),
                  [&](Block block, auto view) { back.activation.Forward(block, view, nullptr); });
        Product<true>{ByRows(y, count, width, Use::kLeft), dz_by_rows, kernel.Gradient()[0].FromRow(channels.begin),
                      width, Words(count), filters, !is_first, prefetch, kernel.IsLarge()}.Run();
      }
      if (!to_input) return;
      Product<false>{dz, kernel[0].FromColumn(channels.begin), y, count, Words(filters), width, false, prefetch,
                     kernel.IsLarge()}.Run();
      EachImage(pixels, channels, Floats(y), [&](Block block, auto view) { back.Take(block, view); });
    });
  }

 private:
  __attribute__((noinline, flatten)) void Write(Matrix sums, int64_t count, Range filters, Number* z) const {
    Range{0, count}.EachPiece(kRow, [&, step = kernel.filters](Range rows) {
      EachPanel(filters.Size(), [&](int64_t c, auto lanes) {
        const Vec bias = bias_.Panel(filters.begin + c);
        const float* from = sums.At(0, c);
        Number* to = z + filters.begin + c;
        if (AsksAhead(step) && c % (kLine * kPack) == 0) AskFor(to, rows.end * step, step, kRow);
        for (int64_t row = rows.begin; row < rows.end; ++row) {
          lanes.Store(to + row * step, Load(from + row * kLanes) + bias);
        }
      });
    });
  }

  const PerChannel bias_;
};

}  // namespace cifar10_estimator
