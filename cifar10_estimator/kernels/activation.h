// y = function(batch_norm(x) · gate + shortcut), on its way to working memory, and its gradient on the way back.
#pragma once
#include <array>

#include "functions.h"
#include "prefetch.h"

namespace cifar10_estimator {

// Pixels that follow each other in the batch, taken as rows of `row` pixels. With a gate, they lie in one image.
struct Block {
  Range pixels, channels;
  int64_t row;
  bool asks_ahead = false;  // for the next row, as nothing else does, and the processor cannot foresee our order
};

// Where a block lies in working memory. `panel_step` leads on by a vector's bytes of channels.
template <class T>
struct View {
  T* data;
  int64_t pixel_step, row_step, panel_step;

  static constexpr uint64_t kWidth = sizeof(Vec) / sizeof(T);
  INLINE T* Panel(uint64_t c) const { return data + c / kWidth * panel_step + c % kWidth; }
};

class Activation {
 public:
  // For each channel, the sums of the gradient behind the norm, and of that times x less its mean.
  struct Sums {
    ChannelSums plain, weighted;
    explicit Sums(int64_t channels) : plain(channels), weighted(channels) {}
    void Settle() { plain.Settle(), weighted.Settle(); }
  };

  explicit Activation(const Layer& layer)
      : layer_(layer), mean_(layer.in.channels, layer.mean), gain_(layer.in.channels),
        offset_(layer.in.channels, layer.offset) {
    std::fill(gain_.begin(), gain_.end(), 1);
    for (int64_t c = 0; layer.scale && c < layer.in.channels; ++c) gain_[c] = layer.scale[c] * Inverse(c);
  }

  template <class T>
  __attribute__((noinline, flatten)) void Forward(Block block, View<T> view, Number* y) const {
    WithFunction(layer_.function, [&](auto function) {
      EachRow(block, view, {y}, [=](const Row row, T* to, auto lanes) {
        for (int64_t i = row.begin; i < row.end; i += row.step, to += view.pixel_step) {
          const Vec value = function.At(row.Sum(lanes.Load(row.x + i) - row.mean, i, lanes));
          lanes.Store(to, value);
          if (y) lanes.Store(y + i, value);
        }
      });
    });
  }

  // y's gradient is that in `view`, plus `dy`. This adds to `wanted.dgate`, and may leave zeros in the view.
  template <bool kClears>
  __attribute__((noinline, flatten)) void Backward(Block block, View<float> view, const Number* dy,
                                                   const InputGradients& wanted, Sums& sums) const {
    Number *const dx = wanted.dx, *const dshortcut = wanted.dshortcut;
    float* const dgate = wanted.dgate ? wanted.dgate + GateOffset(block) : nullptr;
    float *const all_plain = sums.plain.latest.data(), *const all_weighted = sums.weighted.latest.data();
    WithFunction(layer_.function, [&](auto function) {
      EachRow(block, view, {dy, dx}, [=](const Row row, float* from, auto lanes) {
        Vec plain = {}, weighted = {};
        for (int64_t i = row.begin; i < row.end; i += row.step, from += view.pixel_step) {
          const Vec centred = lanes.Load(row.x + i) - row.mean;
          Vec gradient = lanes.Load(from);
          if (kClears) lanes.Store(from, Vec{});
          if (dy) gradient += lanes.Load(dy + i);
          gradient = function.Back(row.Sum(centred, i, lanes), gradient);
          plain += gradient, weighted += gradient * centred;
          if (dshortcut) lanes.Store(dshortcut + i, gradient);
          if (dx) lanes.Store(dx + i, gradient * row.gain);
        }
        const int64_t c = row.channel;
        if (dgate) lanes.Store(dgate + c, lanes.Load(dgate + c) + weighted * gain_.Panel(c) + plain * offset_.Panel(c));
        Store(all_plain + c, Load(all_plain + c) + plain * row.gate);
        Store(all_weighted + c, Load(all_weighted + c) + weighted * row.gate);
      });
    });
  }

  void NormGradients(const std::vector<Sums>& parts, const InputGradients& wanted) const {
    for (int64_t c = 0; c < layer_.in.channels; ++c) {
      double plain = 0, weighted = 0;
      for (const Sums& sums : parts) plain += sums.plain.settled[c], weighted += sums.weighted.settled[c];
      const double inverse = Inverse(c);
      wanted.doffset[c] = plain, wanted.dscale[c] = weighted * inverse;
      wanted.dmean[c] = -plain * gain_[c], wanted.dvariance[c] = -weighted * gain_[c] * inverse * inverse / 2;
    }
  }

 private:
  // One panel of one row of pixels. The gain and the offset include the gate.
  struct Row {
    const Number *x, *shortcut;
    int64_t channel, begin, end, step;
    Vec mean, gain, offset, gate;

    template <class Lanes>
    INLINE Vec Sum(Vec centred, int64_t i, Lanes lanes) const {
      const Vec normalised = centred * gain + offset;
      return shortcut ? normalised + lanes.Load(shortcut + i) : normalised;
    }
  };

  double Inverse(int64_t c) const { return 1 / std::sqrt(double(layer_.variance[c]) + layer_.epsilon); }
  int64_t GateOffset(Block block) const { return block.pixels.begin / layer_.in.Pixels() * layer_.in.channels; }

  // Calls visit(a row, its place in the view, its lanes). That also touches the `others`.
  template <class T, class Visit>
  INLINE void EachRow(const Block block, const View<T> view, std::array<const Number*, 2> others,
                      const Visit visit) const {
    const Number *const x = layer_.x, *const shortcut = layer_.shortcut;
    const float *const means = mean_.data(), *const gains = gain_.data(), *const offsets = offset_.data();
    const float* const gates = layer_.gate ? layer_.gate + GateOffset(block) : nullptr;
    int64_t step = layer_.in.channels, in_view = 0;
    block.pixels.EachPiece(block.row, [&](Range pixels) {
      EachPanel(block.channels.Size(), [&](int64_t within, auto lanes) {
        const int64_t c = block.channels.begin + within;
        if (block.asks_ahead && within % (kLine * kPack) == 0) {
          for (const Number* tensor : {x, shortcut, others[0], others[1]}) {
            AskFor(tensor, pixels.end * step + c, step, block.row);
          }
        }
        const Vec gate = gates ? lanes.Load(gates + c) : Every(1);
        visit(Row{x, shortcut, c, pixels.begin * step + c, pixels.end * step, step, Load(means + c),
                  Load(gains + c) * gate, Load(offsets + c) * gate, gate},
              view.Panel(within) + in_view, lanes);
      });
      in_view += view.row_step;
    });
  }

  const Layer& layer_;
  PerChannel mean_, gain_, offset_;
};

}  // namespace cifar10_estimator
