// What the kernels' TensorFlow ops share.
#pragma once
#include "crew.h"
#include "simd.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "tensorflow/core/platform/threadpool.h"
#include "workers.h"

namespace cifar10_estimator {

namespace tf = tensorflow;

// The float32 library defines the ops, and the bfloat16 one only adds its kernels to them.
using TfNumber = std::conditional_t<kPack == 1, float, tf::bfloat16>;
#define KERNEL_FOR(name, Op) REGISTER_KERNEL_BUILDER(Name(name).Device(tf::DEVICE_CPU).TypeConstraint<TfNumber>("T"), Op)
#define NUMBER_OP(name) REGISTER_OP(name).Attr("T: {float, bfloat16}")

// The linker gives both libraries the same one.
inline Crew& TheCrew() {
  static Crew& crew = *new Crew;
  return crew;
}

// One call of an op, which takes its inputs and gives its outputs in order. After a fault they are all null.
class Call {
 public:
  explicit Call(tf::OpKernelContext* context) : context_(context) {}

  bool Ok() const { return context_->status().ok(); }
  int NextInput() const { return input_; }

  template <class T = float>
  const T* In(const tf::TensorShape& shape, bool present = true) {
    if (!present || !Ok()) return nullptr;
    const tf::Tensor& tensor = context_->input(input_++);
    if (tensor.shape() != shape) context_->SetStatus(absl::InvalidArgumentError("input shapes disagree"));
    return Ok() ? static_cast<const T*>(tensor.data()) : nullptr;
  }

  // It takes the memory of the input `reusing`, if nothing else reads that.
  template <class T = float>
  T* Out(const tf::TensorShape& shape, int reusing = -1) {
    if (!Ok()) return nullptr;
    tf::Tensor* tensor = nullptr;
    context_->SetStatus(reusing < 0 ? context_->allocate_output(output_, shape, &tensor)
                                    : context_->forward_input_or_allocate_output({reusing}, output_, shape, &tensor));
    ++output_;
    if (!Ok()) return nullptr;
    AskForHugePages(tensor->data(), tensor->TotalBytes());
    return static_cast<T*>(tensor->data());
  }

  // Says whether the graph reads any of the next `count` outputs, and passes over them if not.
  bool Wants(int count) {
    for (int i = 0; i < count; ++i) {
      if (context_->output_required(output_ + i)) return true;
    }
    output_ += count;
    return false;
  }

  Number* PassOn(int input) {
    context_->set_output(output_++, context_->input(input));
    return static_cast<Number*>(context_->input(input).data());
  }

  // A light op does not wake the crew: among TensorFlow's own products, that would only get in their threads' way.
  Workers WorkersFor(int64_t items, bool is_light) const {
    const auto* pool = context_->device()->tensorflow_cpu_worker_threads();
    const int threads = std::clamp<int64_t>(items, 1, pool->num_threads);
    auto run = [=](int parts, const std::function<void(int)>& work) {
      auto each = [&](int64_t part, int64_t end) {
        for (; part < end; ++part) work(part);
      };
      if (parts == 1 || threads == 1) each(0, parts);
      else if (is_light && !TheCrew().IsAwake()) pool->workers->ParallelFor(parts, kWorthAThread, each);
      else TheCrew().Run(parts, threads, work);
    };
    return {threads, run};
  }

 private:
  static constexpr int64_t kWorthAThread = 1 << 18;  // cycles

  tf::OpKernelContext* context_;
  int input_ = 0, output_ = 0;
};

inline absl::Status LikeTheInputs(tf::shape_inference::InferenceContext* c) {
  for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->input(i));
  return absl::OkStatus();
}

}  // namespace cifar10_estimator
