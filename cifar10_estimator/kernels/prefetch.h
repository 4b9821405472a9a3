// Asks for the next images while the multipliers work on these, so that neither waits for the other.
#pragma once
#include "layer.h"
#include "simd.h"

namespace cifar10_estimator {

class Prefetch {
 public:
  void Add(const float* tensor, Shape shape, Range images) {
    const int64_t floats = images.Size() * shape.ImageSize();
    if (!tensor || floats <= 0 || floats > kMostFloats) return;
    spans_[count_++] = {tensor + images.begin * shape.ImageSize(), Ceil(floats, kLine)};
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
      for (int64_t i = 0; i < lines; ++i) __builtin_prefetch(span.at + i * kLine, 0, 2);
      span.at += lines * kLine, span.lines -= lines, credit_ -= lines << kShift, next_ += !span.lines;
    }
  }

 private:
  static constexpr int64_t kMostFloats = 1 << 16;  // more would leave the cache before its turn
  static constexpr int kShift = 20;                // credit is counted in lines, in fixed point
  struct Span {
    const float* at;
    int64_t lines;
  };
  Span spans_[6];
  int count_ = 0, next_ = 0;
  int64_t rate_ = 0, credit_ = 0;
};

}  // namespace cifar10_estimator
