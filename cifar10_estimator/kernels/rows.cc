// Layer norm and GELU, each in one pass over float32 or bfloat16 numbers. The arithmetic is float32.
//
// They run between oneDNN's products, so they use TensorFlow's threads and not the crew's.
#include <cmath>

#include "simd.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/platform/threadpool.h"

namespace cifar10_estimator {
namespace {

namespace tf = tensorflow;

typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

constexpr int64_t kMostParts = 32, kLeastInPart = 1 << 14;

// Of `count` numbers. The other lanes are zero.
template <class T>
INLINE Vec Read(const T* at, int64_t count) {
  std::conditional_t<sizeof(T) == 2, Halves, Bits> stored = {};
  std::memcpy(&stored, at, count * sizeof(T));
  return Vec(__builtin_convertvector(stored, Bits) << (32 - 8 * sizeof(T)));
}

INLINE void Write(float* at, int64_t count, Vec value) { std::memcpy(at, &value, count * sizeof(float)); }

INLINE void Write(tf::bfloat16* at, int64_t count, Vec value) {
  const Bits bits = Bits(value);
  const Halves nearest = __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, Halves);
  std::memcpy(at, &nearest, count * sizeof(*at));
}

// Calls visit(first, count) for each vector's worth. Only the last count is not a constant.
template <class Visit>
INLINE void EachVector(int64_t begin, int64_t end, Visit visit) {
  for (; begin + kLanes <= end; begin += kLanes) visit(begin, std::integral_constant<int64_t, kLanes>());
  if (begin < end) visit(begin, end - begin);
}

INLINE float Sum(Vec lanes) {
  Mask others;
  UNROLLED for (int distance = kLanes / 2; distance; distance /= 2) {
    UNROLLED for (int i = 0; i < kLanes; ++i) others[i] = i ^ distance;
    lanes += __builtin_shuffle(lanes, others);
  }
  return lanes[0];
}

// The parts depend on the sizes alone, so no result depends on the threads.
int64_t PartsOf(int64_t numbers) { return std::min(kMostParts, Ceil(numbers, kLeastInPart)); }

// Calls work(part, begin, end) for stretches of `items`.
template <class Work>
void InParts(tf::OpKernelContext* context, int64_t parts, int64_t items, Work work) {
  auto* pool = context->device()->tensorflow_cpu_worker_threads()->workers;
  pool->ParallelFor(parts, kLeastInPart * 16, [&](int64_t part, int64_t end) {
    for (; part < end; ++part) work(part, items * part / parts, items * (part + 1) / parts);
  });
}

// For x up to 0.
INLINE Vec Exp(Vec x) {
  x = Max(Vec{} - 87, x);
  const Mask power = __builtin_convertvector(x * float(M_LOG2E) - 0.5f, Mask);
  const Vec rest = x - __builtin_convertvector(power, Vec) * float(M_LN2);
  Vec series = Vec{} + 1;
  UNROLLED for (int term = 6; term; --term) series = series * (rest * (1.0f / term)) + 1;
  return series * Vec((power + 127) << 23);
}

struct Normal {
  Vec density, below;

  // The tail is formula 26.2.17 of Abramowitz and Stegun, which is right to 7.5e-8.
  INLINE explicit Normal(Vec x) : density(Exp(x * x * -0.5f) * 0.39894228f) {
    const Vec t = 1 / (1 + 0.2316419f * Max(-x, x));
    const Vec tail = t * (0.31938153f + t * (-0.35656378f + t * (1.78147794f + t * (-1.82125598f + t * 1.33027443f))));
    below = x < 0 ? density * tail : 1 - density * tail;
  }
};

template <class T, bool kGradient>
struct GeluOp : tf::OpKernel {
  using OpKernel::OpKernel;

  void Compute(tf::OpKernelContext* context) final {
    const tf::Tensor &input = context->input(0), &last = context->input(kGradient);
    OP_REQUIRES(context, input.shape() == last.shape(), absl::InvalidArgumentError("input shapes disagree"));
    tf::Tensor* output;
    OP_REQUIRES_OK(context, context->forward_input_or_allocate_output({kGradient}, 0, input.shape(), &output));
    const T *x = input.flat<T>().data(), *dy = last.flat<T>().data();
    T* result = output->flat<T>().data();
    InParts(context, PartsOf(input.NumElements()), input.NumElements(), [=](int64_t, int64_t begin, int64_t end) {
      EachVector(begin, end, [=](int64_t i, auto count) {
        const Vec value = Read(x + i, count);
        const Normal normal(value);
        Write(result + i, count,
              kGradient ? Read(dy + i, count) * (normal.below + value * normal.density) : value * normal.below);
      });
    });
  }
};

// Fills `row` with x at a mean of 0 and a variance of 1, and then zeros. Returns the factor that this took.
template <class T>
INLINE float Standardise(const T* x, int64_t channels, float epsilon, float* row) {
  Vec sum = {}, squares = {};
  EachVector(0, channels, [&](int64_t c, auto count) { sum += Read(x + c, count); });
  const float mean = Sum(sum) / channels;
  EachVector(0, channels, [&](int64_t c, auto count) {
    Write(row + c, count, Read(x + c, count) - mean);
    squares += Load(row + c) * Load(row + c);
  });
  const float factor = 1 / std::sqrt(Sum(squares) / channels + epsilon);
  for (int64_t c = 0; c < channels; c += kLanes) Store(row + c, Load(row + c) * factor);
  return factor;
}

template <class T, bool kGradient>
struct LayerNormOp : tf::OpKernel {
  float epsilon;

  explicit LayerNormOp(tf::OpKernelConstruction* c) : OpKernel(c) { c->SetStatus(c->GetAttr("epsilon", &epsilon)); }

  void Compute(tf::OpKernelContext* context) final {
    const tf::Tensor &input = context->input(0), &scale = context->input(1), &last = context->input(2);
    const int64_t channels = scale.NumElements();
    const bool fits = channels && input.dims() && input.dim_size(input.dims() - 1) == channels;
    OP_REQUIRES(context, fits && last.shape() == (kGradient ? input : scale).shape(),
                absl::InvalidArgumentError("input shapes disagree"));
    tf::Tensor *output, *sums;
    OP_REQUIRES_OK(context, context->allocate_output(0, input.shape(), &output));
    const int64_t rows = input.NumElements() / channels, parts = PartsOf(input.NumElements());
    if (kGradient) OP_REQUIRES_OK(context, context->allocate_output(1, {parts, 2, channels}, &sums));
    const float* gamma = scale.flat<float>().data();
    InParts(context, parts, rows, [&](int64_t part, int64_t begin, int64_t end) {
      PerChannel row(channels), dgamma(channels), dbeta(channels);
      for (int64_t at = begin * channels; at < end * channels; at += channels) {
        const float factor = Standardise(input.flat<T>().data() + at, channels, epsilon, row.data());
        T* result = output->flat<T>().data() + at;
        if constexpr (kGradient) {
          const T* dy = last.flat<T>().data() + at;
          Vec level = {}, slope = {};
          EachVector(0, channels, [&](int64_t c, auto count) {
            const Vec given = Read(dy + c, count), scaled = given * Read(gamma + c, count);
            dgamma.Add(c, given * row.Panel(c)), dbeta.Add(c, given);
            level += scaled, slope += scaled * row.Panel(c);
          });
          const float mean = Sum(level) / channels, along = Sum(slope) / channels;
          EachVector(0, channels, [&](int64_t c, auto count) {
            const Vec scaled = Read(dy + c, count) * Read(gamma + c, count);
            Write(result + c, count, (scaled - mean - along * row.Panel(c)) * factor);
          });
        } else {
          const float* beta = last.flat<float>().data();
          EachVector(0, channels, [&](int64_t c, auto count) {
            Write(result + c, count, row.Panel(c) * Read(gamma + c, count) + Read(beta + c, count));
          });
        }
      }
      if (!kGradient) return;
      float* own = sums->flat<float>().data() + 2 * part * channels;
      std::copy_n(dbeta.data(), channels, std::copy_n(dgamma.data(), channels, own));
    });
  }
};

#define ROW_OP(name, Op, is_gradient)                                                                            \
  REGISTER_KERNEL_BUILDER(Name(name).Device(tf::DEVICE_CPU).TypeConstraint<float>("T"), Op<float, is_gradient>); \
  REGISTER_KERNEL_BUILDER(Name(name).Device(tf::DEVICE_CPU).TypeConstraint<tf::bfloat16>("T"),                   \
                          Op<tf::bfloat16, is_gradient>);                                                        \
  REGISTER_OP(name).Attr("T: {float, bfloat16}").Input("x: T").SetShapeFn(tf::shape_inference::UnchangedShape)

ROW_OP("RowGelu", GeluOp, false).Output("y: T");
ROW_OP("RowGeluGrad", GeluOp, true).Input("dy: T").Output("dx: T");
ROW_OP("RowNorm", LayerNormOp, false).Attr("epsilon: float").Input("gamma: float").Input("beta: float").Output("y: T");
ROW_OP("RowNormGrad", LayerNormOp, true)
    .Attr("epsilon: float")
    .Input("gamma: float")
    .Input("dy: T")
    .Output("dx: T")
    .Output("sums: float");  // each part's gradients of gamma and beta

}  // namespace
}  // namespace cifar10_estimator
