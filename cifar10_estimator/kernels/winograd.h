// Winograd's minimal filtering (Lavin and Gray 2015), as a tiling for convolution.h, at stride 1.
// A 6×6 input tile gives 4×4 outputs of a 3×3 kernel, or 2×2 of a 5×5, for 36 multiplications.
// A 4×4 one gives 2×2 outputs of a 3×3 kernel for 16. It magnifies rounding errors less, and so suits bfloat16.
// The gradients are the adjoints of the same three linear maps.
#pragma once
#include "canvas.h"
#include "product.h"

namespace cifar10_estimator {

// Interpolation points 0, ±kA, ±kB, ∞. These round less than the textbook's ±1, ±2.
constexpr float kA = 0.70710678118654752f, kB = 1.41421356237309505f;

template <int kPoints>
struct InputMap;

template <>
struct InputMap<6> {
  static constexpr int kSize = 6, kPoints = 6;
  static INLINE void Forward(const Vec* d, Vec* v) {
    const Vec even_a = d[4] - 2.f * d[2], odd_a = d[3] - 2.f * d[1];
    const Vec even_b = d[4] - .5f * d[2], odd_b = d[3] - .5f * d[1];
    v[0] = d[0] - 2.5f * d[2] + d[4];
    v[1] = even_a + kA * odd_a, v[2] = even_a - kA * odd_a;
    v[3] = even_b + kB * odd_b, v[4] = even_b - kB * odd_b;
    v[5] = d[1] - 2.5f * d[3] + d[5];
  }
  static INLINE void Adjoint(const Vec* v, Vec* d) {
    const Vec even_a = v[1] + v[2], odd_a = kA * (v[1] - v[2]);
    const Vec even_b = v[3] + v[4], odd_b = kB * (v[3] - v[4]);
    d[0] = v[0];
    d[1] = v[5] - 2.f * odd_a - .5f * odd_b;
    d[2] = -2.5f * v[0] - 2.f * even_a - .5f * even_b;
    d[3] = odd_a + odd_b - 2.5f * v[5];
    d[4] = v[0] + even_a + even_b;
    d[5] = v[5];
  }
};

// Interpolation points 0, ±1, ∞.
template <>
struct InputMap<4> {
  static constexpr int kSize = 4, kPoints = 4;
  static INLINE void Forward(const Vec* d, Vec* v) {
    v[0] = d[0] - d[2], v[1] = d[2] + d[1], v[2] = d[2] - d[1], v[3] = d[3] - d[1];
  }
  static INLINE void Adjoint(const Vec* v, Vec* d) {
    d[0] = v[0], d[1] = v[1] - v[2] - v[3], d[2] = v[1] + v[2] - v[0], d[3] = v[3];
  }
};

// Evaluates a polynomial of kTerms coefficients at the points. Kernels also take the Lagrange denominators.
template <int kPoints, int kTerms, bool kIsKernel>
struct PolynomialMap;

template <int kTerms, bool kIsKernel>
struct PolynomialMap<4, kTerms, kIsKernel> {
  static constexpr int kSize = kTerms, kPoints = 4;
  static constexpr float kScale = kIsKernel ? .5f : 1;
  static INLINE void Forward(const Vec* d, Vec* v) {
    const Vec even = kScale * (kTerms == 3 ? d[0] + d[kTerms - 1] : d[0]), odd = kScale * d[1];
    v[0] = d[0], v[1] = even + odd, v[2] = even - odd, v[3] = d[kTerms - 1];
  }
  static INLINE void Adjoint(const Vec* v, Vec* d) {
    UNROLLED for (int i = 0; i < kTerms; ++i) d[i] = kScale * (i % 2 ? v[1] - v[2] : v[1] + v[2]);
    d[0] += v[0], d[kTerms - 1] += v[3];
  }
};

template <int kTerms, bool kIsKernel>
struct PolynomialMap<6, kTerms, kIsKernel> {
  static constexpr int kSize = kTerms, kPoints = 6;
  static constexpr float kPowersA[5] = {1, kA, .5f, .5f * kA, .25f};
  static constexpr float kPowersB[5] = {1, kB, 2, 2 * kB, 4};
  static constexpr float kScaleA = kIsKernel ? -1 / 1.5f : 1, kScaleB = kIsKernel ? 1 / 6.f : 1;
  static INLINE void Forward(const Vec* d, Vec* v) {
    Vec at_a[2], at_b[2];  // even and odd terms
    UNROLLED for (int i = 0; i < kTerms; ++i) {
      const Vec a = kScaleA * kPowersA[i] * d[i], b = kScaleB * kPowersB[i] * d[i];
      at_a[i % 2] = i < 2 ? a : at_a[i % 2] + a;
      at_b[i % 2] = i < 2 ? b : at_b[i % 2] + b;
    }
    v[0] = d[0];
    v[1] = at_a[0] + at_a[1], v[2] = at_a[0] - at_a[1];
    v[3] = at_b[0] + at_b[1], v[4] = at_b[0] - at_b[1];
    v[5] = d[kTerms - 1];
  }
  static INLINE void Adjoint(const Vec* v, Vec* d) {
    const Vec at_a[2] = {v[1] + v[2], v[1] - v[2]}, at_b[2] = {v[3] + v[4], v[3] - v[4]};
    UNROLLED for (int i = 0; i < kTerms; ++i) {
      d[i] = kScaleA * kPowersA[i] * at_a[i % 2] + kScaleB * kPowersB[i] * at_b[i % 2];
    }
    d[0] += v[0], d[kTerms - 1] += v[5];
  }
};

// Applies a one-dimensional map down the columns of a square, then along its rows.
template <int kIn, int kOut, void (*kMap)(const Vec*, Vec*), class Read, class Write>
INLINE void MapSquare(Read read, Write write) {
  Vec half[kOut][kIn], in[kIn], out[kOut];
  UNROLLED for (int column = 0; column < kIn; ++column) {
    UNROLLED for (int row = 0; row < kIn; ++row) in[row] = read(row, column);
    kMap(in, out);
    UNROLLED for (int row = 0; row < kOut; ++row) half[row][column] = out[row];
  }
  UNROLLED for (int row = 0; row < kOut; ++row) {
    kMap(half[row], out);
    UNROLLED for (int column = 0; column < kOut; ++column) write(row, column, out[column]);
  }
}

// Steps a pointer where the compiler cannot see it. It would otherwise work out all 36 addresses
// ahead and spill them, which costs a tenth of a narrow layer's time.
template <class T>
INLINE void Advance(T*& at, int64_t by) {
  at += by;
  asm("" : "+r"(at));
}

// Moves a square to planes that lie `step` apart, and back by the adjoint.
template <class Map>
struct SquareMap {
  static constexpr int kSize = Map::kSize, kPoints = Map::kPoints, kPlanes = kPoints * kPoints;

  template <class Read, class T>
  static INLINE void ToPlanes(Read read, T* to, int64_t step) {
    MapSquare<kSize, kPoints, Map::Forward>(read, [&](int, int, Vec value) { Store(to, value), Advance(to, step); });
  }

  template <class Write>
  static INLINE void FromPlanes(float* from, int64_t step, Write write) {
    auto read = [&](int row, int) {  // MapSquare reads column by column
      const Vec value = Load(from);
      Advance(from, (row < kPoints - 1 ? kPoints : 1 + kPoints - kPlanes) * step);
      return value;
    };
    MapSquare<kPoints, kSize, Map::Adjoint>(read, write);
  }
};

template <int kPoints, int kKernel>
class Winograd {
 public:
  static constexpr bool kDense = false;
  using KernelMap = SquareMap<PolynomialMap<kPoints, kKernel, true>>;
  using OutputMap = SquareMap<PolynomialMap<kPoints, kPoints + 1 - kKernel, false>>;

  static int64_t Depth(const Layer& layer) { return layer.in.channels; }

  Winograd(const Layer&, const CanvasLayout&) {}

  void Gather(const Canvas& canvas, const int64_t* corners, int64_t count, Range depth, const Planes& planes) const {
    const int64_t row_step = canvas.row_step, step = planes.step;
    for (int64_t c = 0; c < depth.Size(); c += kLanes) {
      const float* const panel = canvas.Panel(depth.begin + c);
      Number* const to = planes[0].NumberAt(0, c);
      for (int64_t tile = 0; tile < count; ++tile) {
        const float* from = panel + corners[tile];
        auto read = [&](int i, int j) { return Load(from + i * row_step + j * kLanes); };
        SquareMap<InputMap<kPoints>>::ToPlanes(read, to + tile * kLanes * kPack, step * kPack);
      }
    }
  }

  // Tiles overlap, so their gradients are added.
  void Scatter(const Canvas& canvas, const int64_t* corners, int64_t count, Range depth, const Planes& planes) const {
    const int64_t row_step = canvas.row_step, step = planes.step;
    for (int64_t c = 0; c < depth.Size(); c += kLanes) {
      float *const panel = canvas.Panel(depth.begin + c), *const from = planes[0].At(0, c);
      for (int64_t tile = 0; tile < count; ++tile) {
        float* to = panel + corners[tile];
        SquareMap<InputMap<kPoints>>::FromPlanes(from + tile * kLanes, step, [&](int i, int j, Vec value) {
          float* at = to + i * row_step + j * kLanes;
          Store(at, Load(at) + value);
        });
      }
    }
  }
};

}  // namespace cifar10_estimator
