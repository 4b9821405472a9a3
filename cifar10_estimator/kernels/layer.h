// One layer on float32 images with their channels last:
//
//   y = relu(batch_norm(x) + shortcut)      any part of which may be absent
//   z = a convolution or a pooling of y     with the mean and variance of each of its channels
//
// Batch norm must see the whole batch before it can scale any of it. So it is cut in two: one layer measures z as it
// writes it, and the next normalises it as it reads. Images go through a few at a time, and stay in cache meanwhile.
#pragma once
#include <cstdint>
#include <functional>

namespace cifar10_estimator {

struct Shape {
  int64_t images, rows, columns, channels;
  int64_t Pixels() const { return rows * columns; }
  int64_t ImageSize() const { return Pixels() * channels; }
};

struct Range {
  int64_t begin, end;
  int64_t Size() const { return end - begin; }
};

// run(parts, work) calls work(part) for each part, on whichever thread is free. Each part keeps sums of its own, so
// that they never depend on the threads' timing.
struct Workers {
  int threads;
  std::function<void(int, const std::function<void(int)>&)> run;
  Range Share(int part, int64_t total) const { return {total * part / threads, total * (part + 1) / threads}; }
};

// A pool that has more channels out than in gets zeros, half of them on each side.
enum class Kind { kConvolution, kMaxPool, kAveragePool };

struct Layer {
  Kind kind;
  Shape in, out;
  int64_t size, stride, top, left;  // of the window, and the padding above and to the left
  bool relu;
  float epsilon;
  const float *x, *shortcut;
  const float *scale, *offset, *mean, *variance;  // all null without batch norm
  const float* kernel;                            // [size, size, in.channels, out.channels]

  int64_t KernelSize() const { return size * size * in.channels * out.channels; }
  bool Activates() const { return relu || scale || shortcut; }
  bool KeepsPixels() const {
    return size == 1 && stride == 1 && !top && !left && in.rows == out.rows && in.columns == out.columns;
  }
  // Then z is x.
  bool OnlyMeasures() const { return !kernel && KeepsPixels() && in.channels == out.channels && !Activates(); }
};

// Here and below, what is null is not wanted, or is zero. z may share x's memory if it has the same shape.
struct Outputs {
  float *z, *mean, *variance, *y;
};

struct OutputGradients {
  const float *z, *mean;  // the outputs themselves, where the moments have gradients
  const float *dz, *dmean, *dvariance, *dy;
};

// dx may share dz's memory, and dshortcut dy's, if they have the same shape.
struct InputGradients {
  float *dx, *dshortcut, *dscale, *doffset, *dmean, *dvariance, *dkernel;
  bool ReachInput() const { return dx || dshortcut || dscale; }
};

void Forward(const Layer& layer, const Outputs& outputs, const Workers& workers);
void Backward(const Layer& layer, const OutputGradients& given, const InputGradients& wanted, const Workers& workers);
// Each image's own gradient of the kernel.
void KernelGradients(const Layer& layer, const float* dz, float* dkernels, const Workers& workers);

}  // namespace cifar10_estimator
