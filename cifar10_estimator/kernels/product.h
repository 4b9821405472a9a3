// The matrix products that the convolutions come down to.
#pragma once
#include "prefetch.h"

namespace cifar10_estimator {

// The rows of a block of sums that stays in registers. It is up to three vectors wide.
constexpr int kBlockRows = kLanes == 16 ? 8 : 4;

// A matrix in panels of kLanes columns, each of them stored row by row.
struct Matrix {
  float* data;
  int64_t panel_step;
  INLINE float* At(int64_t row, uint64_t column) const {
    return data + column / kLanes * panel_step + row * kLanes + column % kLanes;
  }
};

// Matrices of one size. Their rows are rounded up, so that a product needs no code for a partial block.
struct Planes {
  int64_t panel_step, step;
  float* data;
  Planes(Use use, int64_t count, int64_t rows, int64_t columns)
      : panel_step(OddLines(RoundUp(rows, kLanes) * kLanes)), step(OddLines(Ceil(columns, kLanes) * panel_step)),
        data(Scratch(use, count * step)) {}
  INLINE Matrix operator[](int64_t plane) const { return {data + plane * step, panel_step}; }
};

// c[rows × width] (+)= a[rows × depth] · b[depth × width]. With kTransposed, `a` is stored as [depth × rows].
template <bool kTransposed>
struct Product {
  Matrix a, b, c;
  int64_t rows, depth, width;
  bool accumulate;
  Prefetch& prefetch;  // advanced by the number of vector multiplications

  template <int kRows, int kVecs>
  INLINE void Block(int64_t row, int64_t column, int64_t begin, int64_t end) const {
    Vec sum[kRows][kVecs] = {};
    const float* right = b.At(begin, column);
    const int64_t run = kTransposed ? end - begin : kLanes;
    for (int64_t first = begin; first < end; first += run) {
      const float* left = kTransposed ? a.At(first, row) : a.At(row, first);
      const float* const stop = right + std::min(run, end - first) * kLanes;
      do {
        Vec factors[kVecs];
        UNROLLED for (int v = 0; v < kVecs; ++v) factors[v] = Load(right + v * b.panel_step);
        UNROLLED for (int r = 0; r < kRows; ++r) {
          UNROLLED for (int v = 0; v < kVecs; ++v) sum[r][v] += left[kTransposed ? r : r * kLanes] * factors[v];
        }
        left += kTransposed ? kLanes : 1, right += kLanes;
      } while (right != stop);
    }
    float* const out = c.At(row, column);
    auto each = [&](auto visit) __attribute__((always_inline)) {
      UNROLLED for (int v = 0; v < kVecs; ++v) {
        UNROLLED for (int r = 0; r < kRows; ++r) visit(out + v * c.panel_step + r * kLanes, sum[r][v]);
      }
    };
    if (accumulate || begin) each([](float* at, Vec value) { Store(at, Load(at) + value); });
    else each([](float* at, Vec value) { Store(at, value); });
  }

  template <int kRows, int kVecs>
  __attribute__((noinline)) void Columns(int64_t column, int64_t begin, int64_t end) const {
    const Product local = *this;  // stores may alias *this, but not a copy in registers
    for (int64_t row = 0; row < local.rows; row += kRows) {
      local.prefetch.Advance(kRows * kVecs * (end - begin));
      local.Block<kRows, kVecs>(row, column, begin, end);
    }
  }

  INLINE void Run() const {
    constexpr int64_t kRun = 2048 / kLanes;  // so much of b's columns stays in the first-level cache
    for (int64_t begin = 0; begin < depth; begin += kRun) {
      const int64_t end = std::min(begin + kRun, depth);
      int64_t column = 0, left = Ceil(width, kLanes);
      // Two blocks of two vectors keep the multipliers busier than one of three and one of one.
      for (; left >= 3 && left != 4; left -= 3, column += 3 * kLanes) Columns<kBlockRows, 3>(column, begin, end);
      for (; left >= 2; left -= 2, column += 2 * kLanes) Columns<kBlockRows, 2>(column, begin, end);
      if (left) Columns<kLanes, 1>(column, begin, end);
    }
  }
};

}  // namespace cifar10_estimator
