// The tiling for convolution.h that takes any size and stride: each output pixel's window becomes a matrix's row.
#pragma once
#include "canvas.h"
#include "product.h"

namespace cifar10_estimator {

class Patches {
 public:
  struct Copy {
    static constexpr int kSize = 1;
    template <class Read>
    static INLINE void ToPlanes(Read read, float* to, int64_t) { Store(to, read(0, 0)); }
    template <class Write>
    static INLINE void FromPlanes(float* from, int64_t, Write write) { write(0, 0, Load(from)); }
  };

  static constexpr int kPlanes = 1;
  static constexpr bool kDense = true;
  using KernelMap = Copy;
  using OutputMap = Copy;

  static int64_t Depth(const Layer& layer) { return layer.size * layer.size * layer.in.channels; }

  Patches(const Layer& layer, const CanvasLayout& layout) {
    const int64_t length = layer.size * layer.in.channels;
    for (int64_t row = 0; row < layer.size; ++row) {
      const int64_t begin = row * length, end = begin + length;
      for (int64_t column = begin / kLanes * kLanes; column < end; column += kLanes) {
        pieces_.push_back({column, row * layout.row_step + column - begin, begin - column, end - column});
      }
    }
  }

  void Gather(const Canvas& canvas, const int64_t* corners, int64_t count, const Planes& planes) const {
    for (const Piece piece : pieces_) {
      const Mask own = LanesBetween(piece.begin, piece.end);
      const float* from = canvas.data + piece.offset;
      float* to = planes[0].At(0, piece.column);
      for (int64_t tile = 0; tile < count; ++tile, to += kLanes) {
        Store(to, own ? Load(from + corners[tile]) : piece.begin > 0 ? Load(to) : Vec{});
      }
    }
  }

  void Scatter(const Canvas& canvas, const int64_t* corners, int64_t count, const Planes& planes) const {
    for (const Piece piece : pieces_) {
      const Mask own = LanesBetween(piece.begin, piece.end);
      const float* from = planes[0].At(0, piece.column);
      float* to = canvas.data + piece.offset;
      for (int64_t tile = 0; tile < count; ++tile, from += kLanes) {
        Store(to + corners[tile], Load(to + corners[tile]) + (own ? Load(from) : Vec{}));
      }
    }
  }

 private:
  // The lanes [begin, end) of the matrix's panel at `column` come from one row of the window.
  struct Piece {
    int64_t column, offset, begin, end;
  };
  std::vector<Piece> pieces_;
};

}  // namespace cifar10_estimator
