// The widest float32 vector of the instruction set that this is compiled for.
#pragma once
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

namespace cifar10_estimator {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int kLine = 16;  // floats in a cache line

typedef float Vec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef int32_t Mask __attribute__((vector_size(4 * kLanes), aligned(4)));

INLINE Vec Load(const float* at) { return *reinterpret_cast<const Vec*>(at); }
INLINE void Store(float* at, Vec value) { *reinterpret_cast<Vec*>(at) = value; }

// If `value` is NaN, so is the result.
INLINE Vec Max(Vec floor, Vec value) {
#if defined(__AVX512F__)
  return _mm512_max_ps(floor, value);
#elif defined(__AVX2__)
  return _mm256_max_ps(floor, value);
#else
  return floor > value ? floor : value;
#endif
}

constexpr int64_t Ceil(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
constexpr int64_t RoundUp(int64_t count, int64_t unit) { return Ceil(count, unit) * unit; }
// Rows that lie an odd number of cache lines apart spread over all of a cache's sets.
constexpr int64_t OddLines(int64_t floats) { return RoundUp(floats, kLine) | kLine; }

INLINE Mask LanesBetween(int64_t begin, int64_t end) {
  Mask mask;
  for (int i = 0; i < kLanes; ++i) mask[i] = begin <= i && i < end ? -1 : 0;
  return mask;
}

// Of a square of kLanes vectors. Each round interleaves its upper half with its lower.
INLINE void Transpose(Vec* rows) {
  Mask low;
  UNROLLED for (int i = 0; i < kLanes; ++i) low[i] = i / 2 + i % 2 * kLanes;
  UNROLLED for (int width = 1; width < kLanes; width *= 2) {
    Vec mixed[kLanes];
    UNROLLED for (int i = 0; i < kLanes; ++i) {
      mixed[i] = __builtin_shuffle(rows[i / 2], rows[(i + kLanes) / 2], low + i % 2 * kLanes / 2);
    }
    UNROLLED for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
}

struct AllLanes {
  INLINE Vec Load(const float* at) const { return cifar10_estimator::Load(at); }
  INLINE void Store(float* at, Vec value) const { cifar10_estimator::Store(at, value); }
};

// Touches only the first `count` floats. The other lanes load as zero.
struct FirstLanes {
#if defined(__AVX512F__)
  __mmask16 mask;
  explicit FirstLanes(int64_t count) : mask(count < kLanes ? (1 << count) - 1 : -1) {}
  INLINE Vec Load(const float* at) const { return _mm512_maskz_loadu_ps(mask, at); }
  INLINE void Store(float* at, Vec value) const { _mm512_mask_storeu_ps(at, mask, value); }
#elif defined(__AVX2__)
  __m256i mask;
  explicit FirstLanes(int64_t count) : mask(__m256i(LanesBetween(0, count))) {}
  INLINE Vec Load(const float* at) const { return _mm256_maskload_ps(at, mask); }
  INLINE void Store(float* at, Vec value) const { _mm256_maskstore_ps(at, mask, value); }
#else
  size_t bytes;
  explicit FirstLanes(int64_t count) : bytes(sizeof(float) * std::min<int64_t>(count, kLanes)) {}
  INLINE Vec Load(const float* at) const {
    Vec value = {};
    std::memcpy(&value, at, bytes);
    return value;
  }
  INLINE void Store(float* at, Vec value) const { std::memcpy(at, &value, bytes); }
#endif
};

// A panel is as many channels as fill a vector. Calls visit(its first channel, its lanes) for each.
template <class Visit>
INLINE void EachPanel(int64_t channels, Visit visit) {
  int64_t c = 0;
  for (; c + kLanes <= channels; c += kLanes) visit(c, AllLanes{});
  if (c < channels) visit(c, FirstLanes(channels - c));
}

// One number for each channel, and then zeros, so that a panel may start at any of them.
struct PerChannel : std::vector<float> {
  explicit PerChannel(int64_t channels) : vector(channels + kLanes) {}
  INLINE Vec Panel(int64_t c) const { return Load(data() + c); }
  INLINE void Add(int64_t c, Vec value) { Store(data() + c, Panel(c) + value); }
};

enum class Use { kInput, kInputGradient, kTiles, kTileGradients, kKernel, kKernelGradient, kOtherParts, kCount };

// Memory that starts on a cache line. The thread keeps it between calls, as fresh pages are slow to touch.
inline float* Scratch(Use use, int64_t floats) {
  static thread_local std::vector<float> storage[int(Use::kCount)];
  auto& own = storage[int(use)];
  if (int64_t(own.size()) < floats + kLine) own = std::vector<float>(floats + kLine);
  return own.data() + -reinterpret_cast<uintptr_t>(own.data()) % (kLine * sizeof(float)) / sizeof(float);
}

}  // namespace cifar10_estimator
