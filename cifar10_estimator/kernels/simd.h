// Eight float32 lanes, and the one matrix product that the convolutions need.
#pragma once
#include <cstdint>
#include <functional>

namespace cifar10_estimator {

constexpr int kLanes = 8;
typedef float Vec __attribute__((vector_size(32), aligned(4), may_alias));

inline Vec Load(const float* at) { return *reinterpret_cast<const Vec*>(at); }
inline void Store(float* at, Vec value) { *reinterpret_cast<Vec*>(at) = value; }

struct Shape {
  int64_t images, rows, columns, channels;
  int64_t ImageSize() const { return rows * columns * channels; }
};

// Work is cut into a fixed number of parts, so sums never depend on thread timing.
struct Workers {
  int parts;
  std::function<void(const std::function<void(int)>&)> run;
  int64_t Begin(int part, int64_t total) const { return total * part / parts; }
};

// c[rows × width] (+)= a[rows × depth] · b[depth × width]; `a` may be strided either way.
struct Product {
  const float* a;
  int64_t a_row_step, a_depth_step;
  const float* b;
  float* c;
  int64_t rows, depth, width;
  bool accumulate;

  template <int kRows, int kVecs>
  inline void Block(int64_t row, int64_t column) const {
    Vec sum[kRows][kVecs] = {};
    const float* left = a + row * a_row_step;
    const float* right = b + column;
    for (int64_t d = 0; d < depth; ++d, left += a_depth_step, right += width) {
#pragma GCC unroll 6
      for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 2
        for (int v = 0; v < kVecs; ++v) sum[r][v] += left[r * a_row_step] * Load(right + v * kLanes);
      }
    }
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 2
      for (int v = 0; v < kVecs; ++v) {
        float* out = c + (row + r) * width + column + v * kLanes;
        Store(out, accumulate ? Load(out) + sum[r][v] : sum[r][v]);
      }
    }
  }

  template <int kVecs>
  inline void Columns(int64_t column) const {
    int64_t row = 0;
    // Two blocks of four keep the multipliers busier than one of six and one of two.
    for (; rows - row >= 6 && rows - row != 8; row += 6) Block<6, kVecs>(row, column);
    for (; rows - row >= 4; row += 4) Block<4, kVecs>(row, column);
    for (; row < rows; ++row) Block<1, kVecs>(row, column);
  }

  void Run() const {
    const Product local = *this;  // stores may alias *this, but not a copy in registers
    int64_t column = 0;
    for (; column + 2 * kLanes <= width; column += 2 * kLanes) local.Columns<2>(column);
    if (column < width) local.Columns<1>(column);
  }
};

}  // namespace cifar10_estimator
