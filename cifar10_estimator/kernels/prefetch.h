// Asks for the next pixels while the multipliers work on these, so that neither waits for the other.
#pragma once
#include "simd.h"
#include "workers.h"

namespace cifar10_estimator {

// One cache line in each of `count` pixels.
INLINE void AskFor(const Number* tensor, int64_t first, int64_t step, int64_t count) {
  for (int64_t i = 0; tensor && i < count; ++i) __builtin_prefetch(tensor + first + i * step, 0, 2);
}

class Prefetch {
 public:
  static bool Takes(int64_t numbers) { return numbers <= kMostLines * kLine * kPack; }

  void Add(const Number* tensor, Range pixels, int64_t channels) {
    const int64_t numbers = pixels.Size() * channels;
    if (tensor && numbers > 0 && Takes(numbers)) {
      spans_[count_++] = {tensor + pixels.begin * channels, Ceil(numbers, kLine * kPack)};
    }
  }

  // So that the last line is asked for as this much work ends.
  void SpreadOver(int64_t work) {
    int64_t lines = 0;
    for (int i = 0; i < count_; ++i) lines += spans_[i].lines;
    rate_ = Ceil(lines << kShift, work);
  }

  INLINE void Advance(int64_t work) {
    credit_ += work * rate_;
    while (credit_ >> kShift && next_ < count_) {
      Span& span = spans_[next_];
      const int64_t lines = std::min(credit_ >> kShift, span.lines);
      for (int64_t i = 0; i < lines; ++i) __builtin_prefetch(span.at + i * kLine * kPack, 0, 2);
      span.at += lines * kLine * kPack, span.lines -= lines, credit_ -= lines << kShift, next_ += !span.lines;
    }
  }

 private:
  static constexpr int64_t kMostLines = 1 << 12;  // more would leave the cache before its turn
  static constexpr int kShift = 20;               // credit is counted in lines, in fixed point
  struct Span {
    const Number* at;
    int64_t lines;
  };
  Span spans_[8];
  int count_ = 0, next_ = 0;
  int64_t rate_ = 0, credit_ = 0;
};

}  // namespace cifar10_estimator
