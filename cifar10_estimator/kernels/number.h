// What activations are stored as, and what products multiply. The source is compiled once for each.
// Weights, sums and all other arithmetic are float32.
#pragma once
#include <cstdint>

namespace cifar10_estimator {

struct BFloat16 {
  uint16_t bits;
};

#ifdef STORES_BFLOAT16
using Number = BFloat16;
#else
using Number = float;
#endif

constexpr int kPack = sizeof(float) / sizeof(Number);  // numbers in a 32-bit word

}  // namespace cifar10_estimator
