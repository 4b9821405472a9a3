// Stride-1 "same" convolution by Winograd's minimal filtering (Lavin and Gray 2015), channels last.
// A 6×6 input tile gives 4×4 outputs of a 3×3 kernel, or 2×2 of a 5×5, for 36 multiplications.
// The gradients are the adjoints of the same three linear maps.
#pragma once
#include <algorithm>
#include <cstring>
#include <vector>

#include "simd.h"

namespace cifar10_estimator {

// Interpolation points 0, ±kA, ±kB, ∞. These round less than the textbook's ±1, ±2.
constexpr float kA = 0.70710678118654752f, kB = 1.41421356237309505f;
constexpr int kPlanes = 36;

struct InputMap {
  static constexpr int kSize = 6;
  static inline void Forward(const Vec* d, Vec* v) {
    const Vec even_a = d[4] - 2.f * d[2], odd_a = d[3] - 2.f * d[1];
    const Vec even_b = d[4] - .5f * d[2], odd_b = d[3] - .5f * d[1];
    v[0] = d[0] - 2.5f * d[2] + d[4];
    v[1] = even_a + kA * odd_a, v[2] = even_a - kA * odd_a;
    v[3] = even_b + kB * odd_b, v[4] = even_b - kB * odd_b;
    v[5] = d[1] - 2.5f * d[3] + d[5];
  }
  static inline void Adjoint(const Vec* v, Vec* d) {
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

// Evaluates a polynomial of kTerms coefficients at the six points. Kernels also take the
// Lagrange denominators.
template <int kTerms, bool kIsKernel>
struct PolynomialMap {
  static constexpr int kSize = kTerms;
  static constexpr float kPowersA[5] = {1, kA, .5f, .5f * kA, .25f};
  static constexpr float kPowersB[5] = {1, kB, 2, 2 * kB, 4};
  static constexpr float kScaleA = kIsKernel ? -1 / 1.5f : 1, kScaleB = kIsKernel ? 1 / 6.f : 1;
  static inline void Forward(const Vec* d, Vec* v) {
    Vec at_a[2], at_b[2];  // even and odd terms
#pragma GCC unroll 5
    for (int i = 0; i < kTerms; ++i) {
      const Vec a = kScaleA * kPowersA[i] * d[i], b = kScaleB * kPowersB[i] * d[i];
      at_a[i % 2] = i < 2 ? a : at_a[i % 2] + a;
      at_b[i % 2] = i < 2 ? b : at_b[i % 2] + b;
    }
    v[0] = d[0];
    v[1] = at_a[0] + at_a[1], v[2] = at_a[0] - at_a[1];
    v[3] = at_b[0] + at_b[1], v[4] = at_b[0] - at_b[1];
    v[5] = d[kTerms - 1];
  }
  static inline void Adjoint(const Vec* v, Vec* d) {
    const Vec at_a[2] = {v[1] + v[2], v[1] - v[2]}, at_b[2] = {v[3] + v[4], v[3] - v[4]};
#pragma GCC unroll 5
    for (int i = 0; i < kTerms; ++i) {
      d[i] = kScaleA * kPowersA[i] * at_a[i % 2] + kScaleB * kPowersB[i] * at_b[i % 2];
    }
    d[0] += v[0], d[kTerms - 1] += v[5];
  }
};

// Applies a one-dimensional map down the columns of a square, then along its rows.
template <int kIn, int kOut, void (*kMap)(const Vec*, Vec*), class Read, class Write>
inline __attribute__((always_inline)) void MapSquare(Read read, Write write) {
  Vec half[kOut][kIn], in[kIn], out[kOut];
#pragma GCC unroll 6
  for (int column = 0; column < kIn; ++column) {
#pragma GCC unroll 6
    for (int row = 0; row < kIn; ++row) in[row] = read(row, column);
    kMap(in, out);
#pragma GCC unroll 6
    for (int row = 0; row < kOut; ++row) half[row][column] = out[row];
  }
#pragma GCC unroll 6
  for (int row = 0; row < kOut; ++row) {
    kMap(half[row], out);
#pragma GCC unroll 6
    for (int column = 0; column < kOut; ++column) write(row, column, out[column]);
  }
}

// 36 matrices, one for each point of the transformed tile, on storage that outlives the call.
struct Planes {
  float* data;
  int64_t step;
  Planes(std::vector<float>& storage, int64_t size) : step((size + 15) / 16 * 16 | 16) {
    // An odd number of cache lines between planes spreads them over all cache sets.
    storage.resize(std::max<size_t>(storage.size(), kPlanes * step + 16));
    data = storage.data() + (-reinterpret_cast<uintptr_t>(storage.data()) % 64) / sizeof(float);
  }
  float* operator[](int plane) const { return data + plane * step; }
};

// Steps a pointer where the compiler cannot see it. It would otherwise work out all 36 addresses
// ahead and spill them, which costs a tenth of a narrow layer's time.
inline __attribute__((always_inline)) void Advance(float*& at, int64_t by) {
  at += by;
  asm("" : "+r"(at));
}

// Moves the square at (top, left) of one image to the planes at `offset`. Outside is zero.
template <class Map>
void ToPlanes(const float* image, Shape shape, int64_t top, int64_t left, Planes planes, int64_t offset) {
  constexpr int kSize = Map::kSize;
  const int64_t channels = shape.channels, row_step = shape.columns * channels;
  const int64_t corner = top * row_step + left * channels;
  const bool inside = top >= 0 && left >= 0 && top + kSize <= shape.rows && left + kSize <= shape.columns;
  for (int64_t c = 0; c < channels; c += kLanes) {
    auto read = [&](int i, int j) { return Load(image + (corner + i * row_step + j * channels + c)); };
    auto read_edge = [&](int i, int j) {
      return uint64_t(top + i) < uint64_t(shape.rows) && uint64_t(left + j) < uint64_t(shape.columns)
                 ? read(i, j) : Vec{};
    };
    float* to = planes.data + offset + c;  // MapSquare writes row by row
    auto write = [&](int, int, Vec value) { Store(to, value), Advance(to, planes.step); };
    if (inside) MapSquare<kSize, 6, Map::Forward>(read, write);
    else MapSquare<kSize, 6, Map::Forward>(read_edge, write);
  }
}

// The adjoint of ToPlanes. Input tiles overlap, so their gradients are added.
template <class Map, bool kAdd>
void FromPlanes(float* image, Shape shape, int64_t top, int64_t left, Planes planes, int64_t offset) {
  constexpr int kSize = Map::kSize;
  const int64_t channels = shape.channels, row_step = shape.columns * channels;
  const int64_t corner = top * row_step + left * channels;
  const bool inside = top >= 0 && left >= 0 && top + kSize <= shape.rows && left + kSize <= shape.columns;
  for (int64_t c = 0; c < channels; c += kLanes) {
    float* from = planes.data + offset + c;  // MapSquare reads column by column
    auto read = [&](int i, int) {
      const Vec value = Load(from);
      Advance(from, (i < 5 ? 6 : 1 - 30) * planes.step);
      return value;
    };
    auto write = [&](int i, int j, Vec value) {
      float* at = image + (corner + i * row_step + j * channels + c);
      Store(at, kAdd ? Load(at) + value : value);
    };
    auto write_edge = [&](int i, int j, Vec value) {
      if (uint64_t(top + i) < uint64_t(shape.rows) && uint64_t(left + j) < uint64_t(shape.columns)) {
        write(i, j, value);
      }
    };
    if (inside) MapSquare<6, kSize, Map::Adjoint>(read, write);
    else MapSquare<6, kSize, Map::Adjoint>(read, write_edge);
  }
}

template <int kKernel>
class Winograd {
 public:
  Winograd(Shape input, int64_t filters)
      : in_(input), out_{input.images, input.rows, input.columns, filters},
        kernel_{1, kKernel, kKernel, input.channels * filters},
        across_((input.columns + kTile - 1) / kTile),
        tiles_(across_ * ((input.rows + kTile - 1) / kTile)),
        // Narrow layers keep a block of tiles in cache; wide ones reuse each kernel plane more.
        block_(kernel_.channels > 64 * 64 ? 96 : kernel_.channels > 32 * 32 ? 48 : 24) {}

  void Forward(const float* x, const float* kernel, float* y, const Workers& workers) const {
    const Planes u(Storage(kKernelPlanes), kernel_.channels);
    ToPlanes<KernelMap>(kernel, kernel_, 0, 0, u, 0);
    workers.run([&](int part) {
      const Planes v(Storage(kInputs), block_ * in_.channels), m(Storage(kOutputs), block_ * out_.channels);
      const int64_t end = workers.Begin(part + 1, in_.images) * tiles_;
      for (int64_t first = workers.Begin(part, in_.images) * tiles_; first < end; first += block_) {
        const int64_t count = std::min(block_, end - first);
        Gather<InputMap>(x, in_, kPad, first, count, v);
        for (int p = 0; p < kPlanes; ++p) {
          Product{v[p], in_.channels, 1, u[p], m[p], count, in_.channels, out_.channels, false}.Run();
        }
        EachTile(first, count, [&](int64_t slot, int64_t image, int64_t top, int64_t left) {
          FromPlanes<OutputMap, false>(y + image * out_.ImageSize(), out_, top, left, m, slot * out_.channels);
        });
      }
    });
  }

  void Backward(const float* x, const float* kernel, const float* dy, float* dx, float* dkernel,
                const Workers& workers) const {
    const int64_t size = kernel_.ImageSize();
    std::vector<float> transposed(size);
    for (int64_t tap = 0; tap < size; tap += kernel_.channels) {
      for (int64_t k = 0; k < out_.channels; ++k) {
        for (int64_t c = 0; c < in_.channels; ++c) {
          transposed[tap + k * in_.channels + c] = kernel[tap + c * out_.channels + k];
        }
      }
    }
    const Planes u(Storage(kKernelPlanes), kernel_.channels);
    ToPlanes<KernelMap>(transposed.data(), kernel_, 0, 0, u, 0);
    std::vector<float> other_parts((workers.parts - 1) * size);
    workers.run([&](int part) {
      KernelGradient(x, dy, workers.Begin(part, in_.images), workers.Begin(part + 1, in_.images),
                     part ? &other_parts[(part - 1) * size] : dkernel, &u, dx);
    });
    for (int part = 1; part < workers.parts; ++part) {
      for (int64_t i = 0; i < size; ++i) dkernel[i] += other_parts[(part - 1) * size + i];
    }
  }

  void PerExample(const float* x, const float* dy, float* dkernels, const Workers& workers) const {
    workers.run([&](int part) {
      for (int64_t n = workers.Begin(part, in_.images); n < workers.Begin(part + 1, in_.images); ++n) {
        KernelGradient(x, dy, n, n + 1, dkernels + n * kernel_.ImageSize(), nullptr, nullptr);
      }
    });
  }

 private:
  static constexpr int kTile = 7 - kKernel, kPad = kKernel / 2;
  using KernelMap = PolynomialMap<kKernel, true>;
  using OutputMap = PolynomialMap<kTile, false>;
  enum Use { kKernelPlanes, kKernelGradient, kInputs, kOutputs, kUses };

  static std::vector<float>& Storage(Use use) {
    static thread_local std::vector<float> storage[kUses];
    return storage[use];
  }

  template <class Visit>
  void EachTile(int64_t first, int64_t count, Visit visit) const {
    for (int64_t slot = 0; slot < count; ++slot) {
      const uint32_t tile = (first + slot) % tiles_, across = across_;
      visit(slot, (first + slot) / tiles_, tile / across * kTile, tile % across * kTile);
    }
  }

  template <class Map>
  void Gather(const float* images, Shape shape, int pad, int64_t first, int64_t count, Planes planes) const {
    EachTile(first, count, [&](int64_t slot, int64_t image, int64_t top, int64_t left) {
      ToPlanes<Map>(images + image * shape.ImageSize(), shape, top - pad, left - pad, planes,
                    slot * shape.channels);
    });
  }

  // The kernel's gradient over images [begin, end) and, given the transposed kernel `u`, theirs.
  void KernelGradient(const float* x, const float* dy, int64_t begin, int64_t end, float* dkernel,
                      const Planes* u, float* dx) const {
    const Planes v(Storage(kInputs), block_ * in_.channels), dm(Storage(kOutputs), block_ * out_.channels);
    const Planes du(Storage(kKernelGradient), kernel_.channels);
    for (int64_t first = begin * tiles_; first < end * tiles_; first += block_) {
      const int64_t count = std::min(block_, end * tiles_ - first);
      Gather<InputMap>(x, in_, kPad, first, count, v);
      Gather<OutputMap>(dy, out_, 0, first, count, dm);
      for (int p = 0; p < kPlanes; ++p) {
        Product{v[p], 1, in_.channels, dm[p], du[p], in_.channels, count, out_.channels,
                first > begin * tiles_}.Run();
        if (u) Product{dm[p], out_.channels, 1, (*u)[p], v[p], count, out_.channels, in_.channels, false}.Run();
      }
      if (!u) continue;
      EachTile(first, count, [&](int64_t slot, int64_t image, int64_t top, int64_t left) {
        float* target = dx + image * in_.ImageSize();
        if (top == 0 && left == 0) std::memset(target, 0, in_.ImageSize() * sizeof(float));
        FromPlanes<InputMap, true>(target, in_, top - kPad, left - kPad, v, slot * in_.channels);
      });
    }
    FromPlanes<KernelMap, false>(dkernel, kernel_, 0, 0, du, 0);
  }

  const Shape in_, out_, kernel_;
  const int64_t across_, tiles_, block_;
};

}  // namespace cifar10_estimator
