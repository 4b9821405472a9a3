// The tiling for convolution.h that takes any size and stride: each output pixel's window becomes a matrix's row.
#pragma once
#include "canvas.h"
#include "kernel.h"

namespace cifar10_estimator {

class Patches {
 public:
  static constexpr bool kDense = true;
  using KernelMap = OnePlane;
  using OutputMap = OnePlane;

  static int64_t Depth(const Layer& layer) { return layer.size * layer.size * layer.in.channels; }

  Patches(const Layer& layer, const CanvasLayout& layout) {
    const int64_t length = layer.size * layer.in.channels;
    for (int64_t row = 0; row < layer.size; ++row) {
      const int64_t begin = row * length, end = begin + length;
      for (int64_t column = begin / kLanes * kLanes; column < end; column += kLanes) {
        const int64_t offset = row * layout.row_step + column - begin;
        pieces_.push_back({column, offset, column >= begin, LanesBetween(begin - column, end - column)});
      }
    }
  }

  void Gather(const Canvas& canvas, const int64_t* corners, int64_t count, Range depth, const Planes& planes) const {
    for (auto next = From(depth.begin); next != pieces_.end() && next->column < depth.end; ++next) {
      const Piece piece = *next;
      const Mask own = piece.lanes;
      const float* from = canvas.data + piece.offset;
      Number* to = planes[0].NumberAt(0, piece.column - depth.begin);
      auto each = [&](auto join) {
        for (int64_t tile = 0; tile < count; ++tile, to += kLanes * kPack) Store(to, join(Load(from + corners[tile])));
      };
      if (!piece.is_first) each([&](Vec value) { return own ? value : Load(to); });
      else each([&](Vec value) { return own ? value : Vec{}; });
    }
  }

  void Scatter(const Canvas& canvas, const int64_t* corners, int64_t count, Range depth, const Planes& planes) const {
    for (auto next = From(depth.begin); next != pieces_.end() && next->column < depth.end; ++next) {
      const Piece piece = *next;
      const Mask own = piece.lanes;
      const float* from = planes[0].At(0, piece.column - depth.begin);
      float* to = canvas.data + piece.offset;
      for (int64_t tile = 0; tile < count; ++tile, from += kLanes) {
        Store(to + corners[tile], Load(to + corners[tile]) + (own ? Load(from) : Vec{}));
      }
    }
  }

 private:
  // The lanes of the matrix's panel at `column` that come from one row of the window.
  struct Piece {
    int64_t column, offset;
    bool is_first;  // of that panel's pieces
    Mask lanes;
  };

  std::vector<Piece>::const_iterator From(int64_t column) const {
    return std::partition_point(pieces_.begin(), pieces_.end(),
                                [=](const Piece& each) { return each.column < column; });
  }

  std::vector<Piece> pieces_;
};

}  // namespace cifar10_estimator
