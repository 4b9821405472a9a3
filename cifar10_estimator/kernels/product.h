// The matrix products that the layers come down to. They multiply words: a float32, or two bfloat16 at once.
#pragma once
#include "prefetch.h"

namespace cifar10_estimator {

// The rows of a block of sums that stays in registers. It is up to three vectors wide.
constexpr int kBlockRows = kLanes == 16 ? 8 : 4;
constexpr int64_t kRun = 2048 / kLanes;  // so many words of a block's columns stay in the first-level cache

// A matrix of words in panels of kLanes columns, each of them stored row by row.
struct Matrix {
  float* data;
  int64_t panel_step;
  INLINE float* At(int64_t row, uint64_t column) const {
    return data + column / kLanes * panel_step + row * kLanes + column % kLanes;
  }
  // In a matrix of Numbers, a word holds neighbouring columns, unless it is said to be packed by rows.
  INLINE Number* NumberAt(int64_t row, uint64_t column) const {
    return reinterpret_cast<Number*>(At(row, column / kPack)) + column % kPack;
  }
  Matrix FromRow(int64_t row) const { return {At(row, 0), panel_step}; }
  Matrix FromColumn(int64_t column) const { return {At(0, column), panel_step}; }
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

constexpr int64_t Words(int64_t numbers) { return Ceil(numbers, kPack); }

// Calls visit(some channels), so few that a block's sums for them stay in cache until they are used.
constexpr int64_t kChunk = 192;
template <class Visit>
INLINE void EachChunk(int64_t channels, int64_t most, Visit visit) {
  Range{0, channels}.EachPiece(RoundUp(Ceil(channels, Ceil(channels, most)), 2 * kLanes), visit);
}

// Each lane's word, from kPack rows.
INLINE Vec Packed(const Vec* rows) {
  if constexpr (kPack == 1) return rows[0];
#if defined(__AVX512BF16__)
  else {
    Bits from;
    UNROLLED for (int i = 0; i < kLanes; ++i) from[i] = i | (i + kLanes) << 16;
    return Vec(_mm512_permutexvar_epi16(__m512i(from), __m512i(_mm512_cvtne2ps_pbh(rows[1], rows[0]))));
  }
#else
  else return Vec(Bits(Widened(Narrowed(rows[0]))) >> 16 | Bits(Widened(Narrowed(rows[1]))));
#endif
}

// A matrix of Numbers, packed by rows. That takes a copy in `to` only where a word holds two.
// It writes whole pairs of panels.
inline Matrix ByRows(const Matrix from, int64_t rows, int64_t columns, const Matrix to) {
  if constexpr (kPack == 1) return from;
  typedef uint16_t Row __attribute__((vector_size(sizeof(Vec))));
  Row first;
  UNROLLED for (int i = 0; i < kLanes; ++i) first[2 * i] = i, first[2 * i + 1] = i + 2 * kLanes;
  for (int64_t c = 0; c < columns; c += 2 * kLanes) {
    const float* row = from.At(0, c / 2);
    float* word = to.At(0, c);
    for (int64_t r = 0; r < rows; r += 2, row += 2 * kLanes, word += kLanes) {
      const Row upper = Row(Load(row)), lower = r + 1 < rows ? Row(Load(row + kLanes)) : Row{};
      Store(word, Vec(__builtin_shuffle(upper, lower, first)));
      Store(word + to.panel_step, Vec(__builtin_shuffle(upper, lower, first + kLanes)));
    }
  }
  return to;
}

inline Matrix ByRows(Matrix from, int64_t rows, int64_t columns, Use use) {
  return kPack == 1 ? from : ByRows(from, rows, columns, Planes(use, 1, Words(rows), RoundUp(columns, 2 * kLanes))[0]);
}

// sum + the product of one word and each lane's. Without the instruction for it, the result is the same but slower.
INLINE Vec MultiplyAdd(Vec sum, float word, Vec words) {
  if constexpr (kPack == 1) return sum + word * words;
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sum, __m512bh(words), __m512bh(_mm512_set1_ps(word)));
#else
  const Bits left = Bits{} + __builtin_bit_cast(uint32_t, word), right = Bits(words);
  return sum + Vec(left & 0xffff0000) * Vec(right & 0xffff0000) + Vec(left << 16) * Vec(right << 16);
#endif
}

// c[rows × width] (+)= a[rows × depth] · b[depth × width], where `depth` counts words and b is packed by rows.
// With kTransposed, `a` is stored as [depth × rows], and is packed by rows too. Half of a last word must be zero.
template <bool kTransposed>
struct Product {
  Matrix a, b, c;
  int64_t rows, depth, width;
  bool accumulate;
  Prefetch& prefetch;   // advanced by the number of vector multiplications
  bool is_far = false;  // whether b, or with kTransposed c, is a kernel too large to be in cache

  template <int kRows, int kVecs>
  INLINE void Block(int64_t row, int64_t column, int64_t begin, int64_t end) const {
    Vec sum[kRows][kVecs] = {};
    const float* right = b.At(begin, column);
    constexpr int64_t run = kTransposed ? 32 : kLanes;
    for (int64_t first = begin; first < end; first += run) {
      prefetch.Advance(kRows * kVecs * std::min(run, end - first));  // the processor drops much of a longer burst
      const float* left = kTransposed ? a.At(first, row) : a.At(row, first);
      const float* const stop = right + std::min(run, end - first) * kLanes;
      do {
        Vec factors[kVecs];
        UNROLLED for (int v = 0; v < kVecs; ++v) factors[v] = Load(right + v * b.panel_step);
        UNROLLED for (int r = 0; r < kRows; ++r) {
          const float word = left[kTransposed ? r : r * kLanes];
          UNROLLED for (int v = 0; v < kVecs; ++v) sum[r][v] = MultiplyAdd(sum[r][v], word, factors[v]);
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
    const bool is_last = column + kVecs * kLanes >= width && end < depth;
    const float* ahead = is_last ? b.At(end, 0) : b.At(begin, column + kVecs * kLanes);
    const int64_t lines =
        !is_far ? 0 : Ceil((kTransposed ? kRows : Ceil(end - begin, Ceil(rows, kRows))) * kLanes, kLine);
    for (int64_t row = 0; row < local.rows; row += kRows) {
      // The next block's sums, or a share of the next columns' factors.
      if (kTransposed) ahead = local.c.At(row + kRows, column);
      for (int64_t line = 0; line < lines; ++line, ahead += kLine) {
        UNROLLED for (int v = 0; v < 3; ++v) {
          if (!kTransposed || v < kVecs) {
            __builtin_prefetch(ahead + v * (kTransposed ? local.c : local.b).panel_step, 0, 2);
          }
        }
      }
      local.Block<kRows, kVecs>(row, column, begin, end);
    }
  }

  INLINE void Run() const {
    const int64_t run = RoundUp(Ceil(depth, Ceil(depth, kRun)), kLanes);
    for (int64_t begin = 0; begin < depth; begin += run) {
      const int64_t end = std::min(begin + run, depth);
      int64_t column = 0, left = Ceil(width, kLanes);
      // Two blocks of two vectors keep the multipliers busier than one of three and one of one.
      for (; left >= 3 && left != 4; left -= 3, column += 3 * kLanes) Columns<kBlockRows, 3>(column, begin, end);
      for (; left >= 2; left -= 2, column += 2 * kLanes) Columns<kBlockRows, 2>(column, begin, end);
      if (left) Columns<kLanes, 1>(column, begin, end);
    }
  }
};

}  // namespace cifar10_estimator
