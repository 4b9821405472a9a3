// Registers layer.h's functions as TensorFlow ops. An input that may be absent is a list.
#include <sys/mman.h>

#include "crew.h"
#include "layer.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "tensorflow/core/platform/threadpool.h"

namespace cifar10_estimator {
namespace {

namespace tf = tensorflow;

// As NumPy does for its large arrays. A layer saves a twentieth of its time, in address translation.
void AskForHugePages(const tf::Tensor& tensor) {
  constexpr uintptr_t kPage = 2 << 20;
  const auto begin = reinterpret_cast<uintptr_t>(tensor.data()), end = begin + tensor.TotalBytes();
  if (end - begin >= kPage) madvise(reinterpret_cast<void*>(begin & -kPage), end - (begin & -kPage), MADV_HUGEPAGE);
}

// One call of an op, which takes its inputs and gives its outputs in order. After a fault they are all null.
class Call {
 public:
  explicit Call(tf::OpKernelContext* context) : context_(context) {}

  bool Ok() const { return context_->status().ok(); }
  int NextInput() const { return input_; }

  const float* In(const tf::TensorShape& shape, bool present = true) {
    if (!present || !Ok()) return nullptr;
    const tf::Tensor& tensor = context_->input(input_++);
    if (tensor.shape() != shape) context_->SetStatus(absl::InvalidArgumentError("input shapes disagree"));
    return Ok() ? tensor.flat<float>().data() : nullptr;
  }

  // It takes the memory of the input `reusing`, if nothing else reads that.
  float* Out(const tf::TensorShape& shape, bool present = true, int reusing = -1) {
    if (!present || !Ok()) return nullptr;
    tf::Tensor* tensor = nullptr;
    context_->SetStatus(reusing < 0 ? context_->allocate_output(output_, shape, &tensor)
                                    : context_->forward_input_or_allocate_output({reusing}, output_, shape, &tensor));
    ++output_;
    if (!Ok()) return nullptr;
    AskForHugePages(*tensor);
    return tensor->flat<float>().data();
  }

  // Says whether the graph reads any of the next `count` outputs, and passes over them if not.
  bool Wants(int count) {
    for (int i = 0; i < count; ++i) {
      if (context_->output_required(output_ + i)) return true;
    }
    output_ += count;
    return false;
  }

  float* PassOn(int input) {
    context_->set_output(output_++, context_->input(input));
    return const_cast<float*>(context_->input(input).flat<float>().data());
  }

  Workers WorkersFor(int64_t images) const {
    const auto* pool = context_->device()->tensorflow_cpu_worker_threads();
    const int threads = std::clamp<int64_t>(images, 1, pool->num_threads);
    auto run = [=](int parts, const std::function<void(int)>& work) {
      if (parts == 1) return work(0);
      static Crew& crew = *new Crew;
      crew.Run(parts, threads, work);
    };
    return {threads, run};
  }

 private:
  tf::OpKernelContext* context_;
  int input_ = 0, output_ = 0;
};

tf::TensorShape Whole(Shape shape) { return {shape.images, shape.rows, shape.columns, shape.channels}; }

// The ops all start with the layer's own inputs and attributes.
class LayerOp : public tf::OpKernel {
 public:
  explicit LayerOp(tf::OpKernelConstruction* c) : OpKernel(c) {
    auto get = [c](const char* name, auto* value) { OP_REQUIRES_OK(c, c->GetAttr(name, value)); };
    std::string kind;
    get("kind", &kind), get("size", &layer_.size), get("stride", &layer_.stride);
    get("top", &layer_.top), get("left", &layer_.left);
    get("rows", &layer_.out.rows), get("columns", &layer_.out.columns), get("channels", &layer_.out.channels);
    get("relu", &layer_.relu), get("epsilon", &layer_.epsilon);
    layer_.kind = kind == "convolution" ? Kind::kConvolution : kind == "max_pool" ? Kind::kMaxPool : Kind::kAveragePool;
    has_shortcut_ = Has(c, "n_shortcut", 1), has_norm_ = Has(c, "n_norm", 4), has_kernel_ = Has(c, "n_kernel", 1);
    OP_REQUIRES(c, has_kernel_ == (kind == "convolution"), absl::InvalidArgumentError("a convolution needs a kernel"));
  }

  void Compute(tf::OpKernelContext* context) final {
    const tf::Tensor& x = context->input(0);
    OP_REQUIRES(context, x.dims() == 4 && x.dim_size(1) && x.dim_size(2) && x.dim_size(3),
                absl::InvalidArgumentError("x must be images with their channels last"));
    Layer layer = layer_;
    layer.in = {x.dim_size(0), x.dim_size(1), x.dim_size(2), x.dim_size(3)};
    layer.out.images = layer.in.images;
    OP_REQUIRES(context, has_kernel_ || layer.in.channels <= layer.out.channels,
                absl::InvalidArgumentError("pooling cannot drop channels"));
    Call call(context);
    layer.x = call.In(x.shape()), layer.shortcut = call.In(x.shape(), has_shortcut_);
    for (auto* vector : {&layer.scale, &layer.offset, &layer.mean, &layer.variance}) {
      *vector = call.In({layer.in.channels}, has_norm_);
    }
    layer.kernel = call.In(KernelShape(layer), has_kernel_);
    if (call.Ok()) Run(layer, call, call.WorkersFor(layer.in.images));
  }

 protected:
  virtual void Run(const Layer& layer, Call& call, const Workers& workers) = 0;

  static bool Has(tf::OpKernelConstruction* c, const char* list, int length) {
    int given = 0;
    c->SetStatus(c->GetAttr(list, &given));
    if (given && given != length) c->SetStatus(absl::InvalidArgumentError("a list has the wrong length"));
    return given;
  }

  static tf::TensorShape KernelShape(const Layer& layer) {
    return {layer.size, layer.size, layer.in.channels, layer.out.channels};
  }

  bool has_shortcut_, has_norm_, has_kernel_;

 private:
  Layer layer_{};
};

class ForwardOp : public LayerOp {
 public:
  explicit ForwardOp(tf::OpKernelConstruction* c) : LayerOp(c), has_y_(Has(c, "n_y", 1)) {}

  void Run(const Layer& layer, Call& call, const Workers& workers) override {
    Outputs outputs{};
    outputs.z = layer.OnlyMeasures() && !has_y_ ? call.PassOn(0) : call.Out(Whole(layer.out), true, 0);
    if (call.Wants(2)) outputs.mean = call.Out({layer.out.channels}), outputs.variance = call.Out({layer.out.channels});
    if (call.Wants(has_y_)) outputs.y = call.Out(Whole(layer.in));
    if (call.Ok()) Forward(layer, outputs, workers);
  }

 private:
  bool has_y_;
};

class BackwardOp : public LayerOp {
 public:
  explicit BackwardOp(tf::OpKernelConstruction* c)
      : LayerOp(c), has_moments_(Has(c, "n_moments", 4)), has_dy_(Has(c, "n_dy", 1)) {}

  void Run(const Layer& layer, Call& call, const Workers& workers) override {
    OutputGradients given{};
    const int dz = call.NextInput();
    given.dz = call.In(Whole(layer.out)), given.z = call.In(Whole(layer.out), has_moments_);
    for (auto* vector : {&given.mean, &given.dmean, &given.dvariance}) {
      *vector = call.In({layer.out.channels}, has_moments_);
    }
    const int dy = has_dy_ ? call.NextInput() : -1;
    given.dy = call.In(Whole(layer.in), has_dy_);

    InputGradients wanted{};
    if (call.Wants(1)) wanted.dx = call.Out(Whole(layer.in), true, dz);
    if (call.Wants(has_shortcut_)) wanted.dshortcut = call.Out(Whole(layer.in), true, dy);
    if (call.Wants(4 * has_norm_)) {
      for (auto* vector : {&wanted.dscale, &wanted.doffset, &wanted.dmean, &wanted.dvariance}) {
        *vector = call.Out({layer.in.channels});
      }
    }
    if (call.Wants(has_kernel_)) wanted.dkernel = call.Out(KernelShape(layer));
    if (call.Ok()) Backward(layer, given, wanted, workers);
  }

 private:
  bool has_moments_, has_dy_;
};

class KernelGradientsOp : public LayerOp {
 public:
  explicit KernelGradientsOp(tf::OpKernelConstruction* c) : LayerOp(c) {
    OP_REQUIRES(c, has_kernel_, absl::InvalidArgumentError("only a convolution has a kernel"));
  }

  void Run(const Layer& layer, Call& call, const Workers& workers) override {
    const float* dz = call.In(Whole(layer.out));
    tf::TensorShape shape = KernelShape(layer);
    shape.InsertDim(0, layer.in.images);
    float* dkernels = call.Out(shape);
    if (call.Ok()) KernelGradients(layer, dz, dkernels, workers);
  }
};

using tf::shape_inference::InferenceContext;

absl::Status ForwardShapes(InferenceContext* c) {
  int64_t rows, columns, channels;
  TF_RETURN_IF_ERROR(c->GetAttr("rows", &rows));
  TF_RETURN_IF_ERROR(c->GetAttr("columns", &columns));
  TF_RETURN_IF_ERROR(c->GetAttr("channels", &channels));
  c->set_output(0, c->MakeShape({c->Dim(c->input(0), 0), rows, columns, channels}));
  for (int i = 1; i < c->num_outputs(); ++i) c->set_output(i, i < 3 ? c->Vector(channels) : c->input(0));
  return absl::OkStatus();
}

absl::Status BackwardShapes(InferenceContext* c) {
  for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->input(i));
  return absl::OkStatus();
}

absl::Status KernelGradientsShape(InferenceContext* c) {
  tf::shape_inference::ShapeHandle shape;
  TF_RETURN_IF_ERROR(c->Concatenate(c->Vector(c->Dim(c->input(0), 0)), c->input(c->num_inputs() - 2), &shape));
  c->set_output(0, shape);
  return absl::OkStatus();
}

#define LAYER_OP(name, kernel)                                                                                    \
  REGISTER_KERNEL_BUILDER(Name(name).Device(tf::DEVICE_CPU), kernel);                                             \
  REGISTER_OP(name)                                                                                               \
      .Input("x: float").Input("shortcut: n_shortcut * float").Input("norm: n_norm * float")                      \
      .Input("kernel: n_kernel * float")                                                                          \
      .Attr("n_shortcut: int >= 0").Attr("n_norm: int >= 0").Attr("n_kernel: int >= 0")                           \
      .Attr("relu: bool").Attr("epsilon: float").Attr("kind: {'convolution', 'max_pool', 'average_pool'}")        \
      .Attr("size: int >= 1").Attr("stride: int >= 1").Attr("top: int >= 0").Attr("left: int >= 0")               \
      .Attr("rows: int >= 1").Attr("columns: int >= 1").Attr("channels: int >= 1")

LAYER_OP("ImageLayer", ForwardOp)
    .Output("z: float").Output("mean: float").Output("variance: float").Output("y: n_y * float")
    .Attr("n_y: int >= 0").SetShapeFn(ForwardShapes);
LAYER_OP("ImageLayerGrad", BackwardOp)
    .Input("dz: float").Input("moments: n_moments * float").Input("dy: n_dy * float")
    .Attr("n_moments: int >= 0").Attr("n_dy: int >= 0")
    .Output("dx: float").Output("dshortcut: n_shortcut * float").Output("dnorm: n_norm * float")
    .Output("dkernel: n_kernel * float").SetShapeFn(BackwardShapes);
LAYER_OP("ImageLayerKernelGrads", KernelGradientsOp)
    .Input("dz: float").Output("dkernels: float").SetShapeFn(KernelGradientsShape);

}  // namespace
}  // namespace cifar10_estimator
