// The activation functions and their slopes, about as exact as a Number is.
#pragma once
#include <cmath>

#include "layer.h"
#include "simd.h"

namespace cifar10_estimator {

// It levels off below -87 and above 87.
INLINE Vec Exp(Vec x) {
  x = Min(Every(87), Max(Every(-87), x));
  const Vec shifted = x * float(M_LOG2E) + 0x1.8p23f;  // which rounds it, and leaves the integer in the low bits
  const Vec rest = x - (shifted - 0x1.8p23f) * float(M_LN2);
  constexpr float kTaylor[] = {1, 1, 1 / 2., 1 / 6., 1 / 24., 1 / 120., 1 / 720.};
  constexpr int kDegree = kPack == 1 ? 6 : 4;
  Vec series = Every(kTaylor[kDegree]);
  UNROLLED for (int term = kDegree - 1; term >= 0; --term) series = series * rest + kTaylor[term];
  return series * Vec((Bits(shifted) + 127) << 23);
}

INLINE Vec Reciprocal(Vec x) {
#if defined(__AVX512F__)
  if (kPack > 1) return _mm512_rcp14_ps(x);
#endif
  return 1 / x;
}

// Back(x, dy) is the gradient with respect to x.
struct Identity {
  static INLINE Vec At(Vec x) { return x; }
  static INLINE Vec Back(Vec, Vec dy) { return dy; }
};

struct Relu {
  static INLINE Vec At(Vec x) { return Max(Vec{}, x); }
  static INLINE Vec Back(Vec x, Vec dy) { return x > 0 ? dy : Vec{}; }
};

struct Silu {
  static INLINE Vec At(Vec x) { return x * Reciprocal(1 + Exp(-x)); }
  static INLINE Vec Back(Vec x, Vec dy) {
    const Vec odds = Exp(-x), sigmoid = Reciprocal(1 + odds);
    return dy * sigmoid * (1 + x * (odds * sigmoid));
  }
};

struct Gelu {
  struct Normal {
    Vec density, below;

    // The tail is formula 26.2.17 of Abramowitz and Stegun, which is right to 7.5e-8.
    INLINE explicit Normal(Vec x) : density(Exp(x * x * -0.5f) * 0.39894228f) {
      const Vec t = Reciprocal(1 + 0.2316419f * Vec(Bits(x) & 0x7fffffff));
      const Vec tail =
          t * (0.31938153f + t * (-0.35656378f + t * (1.78147794f + t * (-1.82125598f + t * 1.33027443f))));
      below = x < 0 ? density * tail : 1 - density * tail;
    }
  };

  static INLINE Vec At(Vec x) { return x * Normal(x).below; }
  static INLINE Vec Back(Vec x, Vec dy) {
    const Normal normal(x);
    return dy * (normal.below + x * normal.density);
  }
};

struct HardSwish {
  static INLINE Vec At(Vec x) { return x * Min(Every(1), Max(Vec{}, x * (1 / 6.f) + 0.5f)); }
  static INLINE Vec Back(Vec x, Vec dy) { return x > -3 ? (x < 3 ? dy * (x * (1 / 3.f) + 0.5f) : dy) : Vec{}; }
};

template <class Run>
INLINE void WithFunction(Function function, Run run) {
  switch (function) {
    case Function::kIdentity: return run(Identity{});
    case Function::kRelu: return run(Relu{});
    case Function::kSilu: return run(Silu{});
    case Function::kGelu: return run(Gelu{});
    case Function::kHardSwish: return run(HardSwish{});
  }
}

}  // namespace cifar10_estimator
