// A convolution as matrix products. A tiling, winograd.h's or patches.h's, cuts the input into tiles and moves each
// to one row of each of its planes. Each plane is multiplied by the kernel's plane, and mapped back to outputs.
#pragma once
#include <optional>

#include "canvas.h"
#include "moments.h"
#include "product.h"

namespace cifar10_estimator {

template <class Tiling>
class Convolution {
  static constexpr int kPlanes = Tiling::kPlanes, kTile = Tiling::OutputMap::kSize, kTaps = Tiling::KernelMap::kSize;

  // Where a tile's outputs lie within a group of images, and how many of its rows and columns exist.
  struct Tile {
    int64_t offset;
    int32_t rows, columns;
  };

  const Layer& layer_;
  const int64_t depth_, filters_, down_, across_, block_;

 public:
  static constexpr float kBorder = 0;
  const CanvasLayout layout;

  Convolution(const Layer& layer, const Workers& workers)
      : layer_(layer), depth_(Tiling::Depth(layer)), filters_(layer.out.channels),
        down_(Ceil(layer.out.rows, kTile)), across_(Ceil(layer.out.columns, kTile)), block_(TilesAtOnce()),
        layout(layer, std::max<int64_t>(1, std::min(block_ / (down_ * across_), Ceil(layer.in.images, workers.threads))),
               (down_ * kTile - 1) * layer.stride + layer.size, (across_ * kTile - 1) * layer.stride + layer.size,
               Tiling::kDense),
        tiling_(layer, layout) {
    const Shape out = layer.out;
    for (int64_t image = 0; image < layout.images; ++image) {
      for (int64_t top = 0; top < out.rows; top += kTile) {
        for (int64_t left = 0; left < out.columns; left += kTile) {
          corners_.push_back(image * layout.image_step + (top * layout.row_step + left * layout.pixel_step) * layer.stride);
          tiles_.push_back({((image * out.rows + top) * out.columns + left) * filters_, int32_t(out.rows - top),
                            int32_t(out.columns - left)});
        }
      }
    }
  }

  // Comes before Forward. Transposed, it comes before a Backward that is to give the input's gradient.
  void LoadKernel(bool transposed, const Workers& workers) {
    const int64_t rows = transposed ? filters_ : depth_, columns = transposed ? depth_ : filters_;
    const Planes& planes = kernel_.emplace(Use::kKernel, kPlanes, rows, columns);
    auto load = [&](Range panels) {
      for (int64_t d = panels.begin * kLanes; d < panels.end * kLanes; d += kLanes) {
        for (int64_t f = 0; f < filters_; f += kLanes) LoadKernelBlock(d, f, transposed, planes);
      }
    };
    const int64_t panels = Ceil(depth_, kLanes);
    if (kPlanes * depth_ * filters_ < kWorthSharing) load({0, panels});
    else workers.run(workers.threads, [&](int part) { load(workers.Share(part, panels)); });
  }

  bool GradientNeedsInput() const { return wants_kernel_gradient; }
  bool wants_kernel_gradient = false;

  void Forward(const Canvas& input, Range images, float* z, Prefetch& prefetch) const {
    prefetch.SpreadOver(ProductWork(images));
    // Each plane's product takes the place of the plane before, which is still in cache.
    const Planes products(Use::kTiles, kPlanes + 1, block_, std::max(depth_, filters_));
    Planes inputs = products;
    inputs.data += inputs.step;
    z += images.begin * layer_.out.ImageSize();
    EachBlock(images, [&](int64_t first, int64_t count) {
      tiling_.Gather(input, &corners_[first], count, inputs);
      for (int p = 0; p < kPlanes; ++p) {
        Product<false>{inputs[p], (*kernel_)[p], products[p], count, depth_, filters_, false, prefetch}.Run();
      }
      EachOutput(first, count, products, [z](int64_t c, auto lanes) {
        return [=](float* from, int64_t step, auto visit) {
          Tiling::OutputMap::FromPlanes(from, step, [&](int i, int j, Vec value) {
            visit(i, j, [&](int64_t at) { lanes.Store(z + c + at, value); });
          });
        };
      });
    });
  }

  // Adds to `dinput` if there is one. Adds to this thread's kernel gradient too, or starts it if `is_first`.
  void Backward(const Canvas& input, Range images, const OutputGradient& dz, const Canvas* dinput, bool is_first,
                Prefetch& prefetch) const {
    prefetch.SpreadOver(ProductWork(images) * (wants_kernel_gradient + bool(dinput)));
    const Planes inputs(Use::kTiles, kPlanes, block_, depth_), dproducts(Use::kTileGradients, kPlanes, block_, filters_);
    const Planes dkernel = KernelGradient();
    const int64_t begin = images.begin * layer_.out.ImageSize();
    EachBlock(images, [&](int64_t first, int64_t count) {
      if (wants_kernel_gradient) tiling_.Gather(input, &corners_[first], count, inputs);
      EachOutput(first, count, dproducts, [&dz, begin](int64_t c, auto lanes) {
        return [=, panel = dz[c]](float* to, int64_t step, auto visit) {
          auto read = [&](int i, int j) {
            Vec value = {};
            visit(i, j, [&](int64_t at) { value = panel.Read(begin + at, lanes); });
            return value;
          };
          Tiling::OutputMap::ToPlanes(read, to, step);
        };
      });
      for (int p = 0; p < kPlanes; ++p) {
        if (wants_kernel_gradient) {
          Product<true>{inputs[p], dproducts[p], dkernel[p], depth_, count, filters_, first || !is_first, prefetch}.Run();
        }
        if (dinput) Product<false>{dproducts[p], (*kernel_)[p], inputs[p], count, filters_, depth_, false, prefetch}.Run();
      }
      if (dinput) tiling_.Scatter(*dinput, &corners_[first], count, inputs);
    });
  }

  // What this thread has added up.
  void TakeKernelGradient(float* dkernel) const {
    const Planes planes = KernelGradient();
    for (int64_t first = 0; first < depth_; first += kLanes) {
      EachPanel(filters_, [&](int64_t f, auto lanes) {
        for (int64_t d = first; d < std::min(first + kLanes, depth_); ++d) {
          Tiling::KernelMap::FromPlanes(planes[0].At(d, f), planes.step, [&](int i, int j, Vec value) {
            lanes.Store(dkernel + ((i * kTaps + j) * depth_ + d) * filters_ + f, value);
          });
        }
      });
    }
  }

 private:
  static constexpr int64_t kWorthSharing = 1 << 15;  // floats

  // Narrow layers keep a block of tiles in cache; wide ones use each of the kernel's numbers more often.
  int64_t TilesAtOnce() const { return depth_ * filters_ > (kPlanes == 1 ? 9 : 4) * 64 * 64 ? 128 : 32; }

  int64_t ProductWork(Range images) const {
    return images.Size() * down_ * across_ * kPlanes * depth_ * Ceil(filters_, kLanes);
  }

  Planes KernelGradient() const { return {Use::kKernelGradient, wants_kernel_gradient ? kPlanes : 0, depth_, filters_}; }

  void LoadKernelBlock(int64_t d, int64_t f, bool transposed, const Planes& planes) const {
    const int64_t rows = std::min<int64_t>(kLanes, depth_ - d);
    const FirstLanes lanes(filters_ - f);
    Vec block[kTaps * kTaps][kLanes];
    for (int tap = 0; tap < kTaps * kTaps; ++tap) {
      const float* from = layer_.kernel + (tap * depth_ + d) * filters_ + f;
      UNROLLED for (int r = 0; r < kLanes; ++r) block[tap][r] = r < rows ? lanes.Load(from + r * filters_) : Vec{};
      if (transposed) Transpose(block[tap]);
    }
    float* to = transposed ? planes[0].At(f, d) : planes[0].At(d, f);
    for (int r = 0; r < kLanes; ++r) {
      Tiling::KernelMap::ToPlanes([&](int i, int j) { return block[i * kTaps + j][r]; }, to + r * kLanes, planes.step);
    }
  }

  // Calls visit(first tile, count), with blocks as even as whole rows of a product's registers allow.
  template <class Visit>
  INLINE void EachBlock(Range images, Visit visit) const {
    const int64_t tiles = images.Size() * down_ * across_, size = RoundUp(Ceil(tiles, Ceil(tiles, block_)), kBlockRows);
    for (int64_t first = 0; first < tiles; first += size) visit(first, std::min(size, tiles - first));
  }

  // `map_of(channel, lanes)` gives a panel's map. For each tile, calls map(its row in the planes, their step, visit).
  // visit(row, column, use) in turn calls use(that output's offset), unless it is past the image's edge.
  template <class MapOf>
  __attribute__((noinline, flatten)) void EachOutput(int64_t first, int64_t count, Planes planes, MapOf map_of) const {
    const int64_t filters = filters_, row_step = layer_.out.columns * filters;
    const Tile* const tiles = &tiles_[first];
    EachPanel(filters, [&](int64_t c, auto lanes) {
      const auto map = map_of(c, lanes);
      float* row = planes[0].At(0, c);
      for (const Tile* next = tiles; next != tiles + count; ++next, row += kLanes) {
        const Tile tile = *next;
        auto inside = [&](int i, int j, auto use) { use(tile.offset + i * row_step + j * filters); };
        auto at_edge = [&](int i, int j, auto use) {
          if (i < tile.rows && j < tile.columns) inside(i, j, use);
        };
        if (kTile == 1 || (tile.rows >= kTile && tile.columns >= kTile)) map(row, planes.step, inside);
        else map(row, planes.step, at_edge);
      }
    });
  }

  const Tiling tiling_;
  std::vector<int64_t> corners_;  // of each tile on the canvas
  std::vector<Tile> tiles_;
  std::optional<Planes> kernel_;
};

}  // namespace cifar10_estimator
