// Registers the kernels as TensorFlow ops. ops.py decides which shapes they get.
#include "batch_norm.h"
#include "max_pool.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "tensorflow/core/platform/threadpool.h"
#include "winograd.h"

namespace cifar10_estimator {
namespace {

namespace tf = tensorflow;
using tf::shape_inference::InferenceContext;

// A shape function for ops whose outputs have the shapes of the given inputs.
template <int... kInputs>
absl::Status LikeInputs(InferenceContext* c) {
  int output = 0;
  (c->set_output(output++, c->input(kInputs)), ...);
  return absl::OkStatus();
}

absl::Status SetInPython(InferenceContext* c) {
  c->set_output(0, c->UnknownShape());
  return absl::OkStatus();
}

// One call of an op whose first input is a batch of images.
struct Call {
  tf::OpKernelContext* context;
  Shape shape;
  Workers workers;

  const float* In(int index) const { return context->input(index).flat<float>().data(); }
  const tf::TensorShape& ShapeOf(int index) const { return context->input(index).shape(); }
  bool Ok() const { return context->status().ok(); }

  void Expect(int index, const tf::TensorShape& expected) const {
    if (ShapeOf(index) != expected) context->SetStatus(absl::InvalidArgumentError("input shapes disagree"));
  }

  float* Out(int index, const tf::TensorShape& size, int reusing = -1) const {
    tf::Tensor* tensor = nullptr;
    context->SetStatus(reusing < 0 ? context->allocate_output(index, size, &tensor)
                                   : context->forward_input_or_allocate_output({reusing}, index, size, &tensor));
    return Ok() ? tensor->flat<float>().data() : nullptr;
  }

  template <class Run>
  void Convolve(int64_t size, int64_t filters, Run run) const {
    if (filters % kLanes || (size != 3 && size != 5)) {
      context->SetStatus(absl::InvalidArgumentError("kernels must be 3x3 or 5x5, with filters in eights"));
    }
    if (!Ok()) return;
    if (size == 3) run(Winograd<3>(shape, filters));
    else run(Winograd<5>(shape, filters));
  }
};

class ImageOp : public tf::OpKernel {
 public:
  using OpKernel::OpKernel;
  virtual void Run(const Call& call) = 0;

  void Compute(tf::OpKernelContext* context) final {
    const tf::Tensor& x = context->input(0);
    OP_REQUIRES(context, x.dims() == 4 && x.NumElements() > 0 && x.dim_size(3) % kLanes == 0,
                absl::InvalidArgumentError("images must be non-empty, with channels last and in eights"));
    const auto* threads = context->device()->tensorflow_cpu_worker_threads();
    const int parts = std::min<int64_t>(threads->num_threads, x.dim_size(0));
    auto run = [=](const std::function<void(int)>& work) {
      if (parts == 1) return work(0);
      using Pool = tf::thread::ThreadPool;
      threads->workers->ParallelFor(
          parts, Pool::SchedulingParams(Pool::SchedulingStrategy::kFixedBlockSize, std::nullopt, 1),
          [&](int64_t begin, int64_t end) { while (begin < end) work(begin++); });
    };
    Run({context, {x.dim_size(0), x.dim_size(1), x.dim_size(2), x.dim_size(3)}, {parts, run}});
  }
};

struct ConvOp : ImageOp {
  using ImageOp::ImageOp;
  void Run(const Call& call) override {
    const auto [images, rows, columns, channels] = call.shape;
    OP_REQUIRES(call.context, call.ShapeOf(1).dims() == 4, absl::InvalidArgumentError("kernel must be 4-D"));
    const int64_t size = call.ShapeOf(1).dim_size(0), filters = call.ShapeOf(1).dim_size(3);
    const tf::TensorShape output({images, rows, columns, filters});
    call.Expect(1, {size, size, channels, filters});
    if (num_inputs() == 2) {
      float* y = call.Out(0, output);
      call.Convolve(size, filters, [&](auto conv) { conv.Forward(call.In(0), call.In(1), y, call.workers); });
    } else {
      call.Expect(2, output);
      float *dx = call.Out(0, call.ShapeOf(0)), *dkernel = call.Out(1, call.ShapeOf(1));
      call.Convolve(size, filters, [&](auto conv) {
        conv.Backward(call.In(0), call.In(1), call.In(2), dx, dkernel, call.workers);
      });
    }
  }
};

struct PerExampleOp : ImageOp {
  int64_t size;
  explicit PerExampleOp(tf::OpKernelConstruction* c) : ImageOp(c) { OP_REQUIRES_OK(c, c->GetAttr("size", &size)); }
  void Run(const Call& call) override {
    const auto [images, rows, columns, channels] = call.shape;
    OP_REQUIRES(call.context, call.ShapeOf(1).dims() == 4, absl::InvalidArgumentError("dy must be 4-D"));
    const int64_t filters = call.ShapeOf(1).dim_size(3);
    call.Expect(1, {images, rows, columns, filters});
    float* dkernels = call.Out(0, {images, size, size, channels, filters});
    call.Convolve(size, filters, [&](auto conv) { conv.PerExample(call.In(0), call.In(1), dkernels, call.workers); });
  }
};

template <bool kGradient>
struct NormOp : ImageOp {
  float epsilon;
  bool relu;
  explicit NormOp(tf::OpKernelConstruction* c) : ImageOp(c) {
    OP_REQUIRES_OK(c, c->GetAttr("epsilon", &epsilon));
    OP_REQUIRES_OK(c, c->GetAttr("relu", &relu));
  }
  void Run(const Call& call) override {
    const auto [images, rows, columns, channels] = call.shape;
    const BatchNorm norm{images * rows * columns, channels, epsilon, relu, call.workers};
    const tf::TensorShape &full = call.ShapeOf(0), vector({channels});
    for (int i = 1; i < num_inputs(); ++i) call.Expect(i, i < (kGradient ? 4 : 3) ? vector : full);
    float *out = call.Out(0, full), *first = call.Out(1, vector), *second = call.Out(2, vector);
    if (kGradient) {
      const float* dy = call.In(5);
      float* dsum = call.Out(3, full, 5);
      if (!call.Ok()) return;
      norm.Backward(dy, call.In(0), call.In(4), call.In(1), call.In(2), call.In(3), out, first, second, dsum);
    } else if (call.Ok()) {
      norm.Forward(call.In(0), call.In(1), call.In(2), num_inputs() > 3 ? call.In(3) : nullptr, out, first, second);
    }
  }
};

struct PoolOp : ImageOp {
  using ImageOp::ImageOp;
  void Run(const Call& call) override {
    const auto [images, rows, columns, channels] = call.shape;
    const tf::TensorShape pooled({images, rows / 2, columns / 2, channels});
    call.Expect(0, {images, rows / 2 * 2, columns / 2 * 2, channels});
    for (int i = 1; i < num_inputs(); ++i) call.Expect(i, pooled);
    float* out = call.Out(0, num_inputs() == 1 ? pooled : call.ShapeOf(0));
    if (!call.Ok()) return;
    if (num_inputs() == 1) MaxPool(call.shape, call.In(0), out, call.workers);
    else MaxPoolGradient(call.shape, call.In(0), call.In(1), call.In(2), out, call.workers);
  }
};

#define CPU_OP(name, kernel) \
  REGISTER_KERNEL_BUILDER(Name(name).Device(tf::DEVICE_CPU), kernel); \
  REGISTER_OP(name).Input("x: float")

CPU_OP("WinogradConv", ConvOp).Input("kernel: float").Output("y: float").SetShapeFn(SetInPython);
CPU_OP("WinogradConvGrad", ConvOp).Input("kernel: float").Input("dy: float")
    .Output("dx: float").Output("dkernel: float").SetShapeFn(LikeInputs<0, 1>);
CPU_OP("WinogradPerExample", PerExampleOp).Input("dy: float").Attr("size: int >= 1")
    .Output("dkernels: float").SetShapeFn(SetInPython);
CPU_OP("NormAddRelu", NormOp<false>).Input("scale: float").Input("offset: float").Input("shortcut: n * float")
    .Attr("n: int >= 0").Attr("epsilon: float").Attr("relu: bool")
    .Output("y: float").Output("mean: float").Output("variance: float").SetShapeFn(LikeInputs<0, 1, 1>);
CPU_OP("NormAddReluGrad", NormOp<true>).Input("scale: float").Input("mean: float").Input("variance: float")
    .Input("y: float").Input("dy: float").Attr("epsilon: float").Attr("relu: bool")
    .Output("dx: float").Output("dscale: float").Output("doffset: float").Output("dsum: float")
    .SetShapeFn(LikeInputs<0, 1, 1, 0>);
CPU_OP("HalvingMaxPool", PoolOp).Output("y: float").SetShapeFn(SetInPython);
CPU_OP("HalvingMaxPoolGrad", PoolOp).Input("y: float").Input("dy: float")
    .Output("dx: float").SetShapeFn(LikeInputs<0>);

}  // namespace
}  // namespace cifar10_estimator
