// Takes each group of images through a layer's stages while it is in cache. Nothing here knows of TensorFlow.
#include "layer.h"

#include "activation.h"
#include "convolution.h"
#include "patches.h"
#include "pooling.h"
#include "winograd.h"

namespace cifar10_estimator {
namespace {

// Calls visit(a group, the next one).
template <class Visit>
void EachGroup(Range images, int64_t size, Visit visit) {
  for (int64_t first = images.begin; first < images.end; first += size) {
    const int64_t end = std::min(first + size, images.end);
    visit(Range{first, end}, Range{end, std::min(end + size, images.end)});
  }
}

// Where each pixel stands alone, each row can count as an image, and so fit in cache.
Layer InRows(Layer layer) {
  if (!layer.KeepsPixels()) return layer;
  for (Shape* shape : {&layer.in, &layer.out}) shape->images *= shape->rows, shape->rows = 1;
  return layer;
}

// `images` is how many share one transform of the kernel, which costs about as much as 16 tiles.
bool WinogradPays(const Layer& layer, int64_t images) {
  if (layer.stride != 1 || (layer.size != 3 && layer.size != 5) || layer.in.channels < 8) return false;
  const int64_t side = 7 - layer.size, tiles = Ceil(layer.out.rows, side) * Ceil(layer.out.columns, side);
  return 36 * (images * tiles + 16) < layer.size * layer.size * (images * layer.out.Pixels() + 16);
}

template <class Run>
void WithConvolution(const Layer& layer, int64_t images, const Workers& workers, Run run) {
  if (!WinogradPays(layer, images)) run(Convolution<Patches>(layer, workers));
  else if (layer.size == 3) run(Convolution<Winograd<3>>(layer, workers));
  else run(Convolution<Winograd<5>>(layer, workers));
}

template <class Run>
void WithPooling(const Layer& layer, Run run) {
  if (layer.kind == Kind::kAveragePool) {
    return layer.size == 1 ? run(Pooling<false, 1>(layer)) : run(Pooling<false, 0>(layer));
  }
  if (layer.size == 2) run(Pooling<true, 2>(layer));
  else if (layer.size == 3) run(Pooling<true, 3>(layer));
  else run(Pooling<true, 0>(layer));
}

template <class Core>
void RunForward(const Layer& layer, const Core& core, const Outputs& outputs, const Workers& workers) {
  const Activation activation(layer);
  std::vector<Moments> moments(workers.parts, Moments(layer.out));
  workers.run([&](int part) {
    const Canvas input(core.layout, Use::kInput, Core::kBorder);
    EachGroup(workers.Share(part, layer.in.images), input.images, [&](Range images, Range next) {
      if (!layer.OnlyMeasures() || outputs.z != layer.x) {
        activation.Forward(images, input, outputs.y);
        Prefetch prefetch;
        for (const float* tensor : {layer.x, layer.shortcut}) prefetch.Add(tensor, layer.in, next);
        prefetch.Add(outputs.y, layer.in, next);
        if (outputs.z != layer.x) prefetch.Add(outputs.z, layer.out, next);
        core.Forward(input, images, outputs.z, prefetch);
      }
      if (outputs.mean) moments[part].Add(outputs.z, images);
    });
  });
  if (outputs.mean) Moments::Join(moments, outputs.mean, outputs.variance);
}

template <class Core>
void RunBackward(const Layer& layer, const Core& core, const OutputGradients& given, const InputGradients& wanted,
                 const Workers& workers) {
  const Activation activation(layer);
  const OutputGradient dz(layer.out, given);
  std::vector<Activation::Sums> sums(workers.parts, Activation::Sums(layer.in.channels));
  const int64_t size = wanted.dkernel ? layer.KernelSize() : 0;
  float* const other_parts = Scratch(Use::kOtherParts, (workers.parts - 1) * size);
  workers.run([&](int part) {
    const Canvas input(core.layout, Use::kInput, Core::kBorder);
    std::optional<Canvas> dinput;
    if (wanted.ReachInput()) dinput.emplace(core.layout, Use::kInputGradient, 0);
    const Range own = workers.Share(part, layer.in.images);
    EachGroup(own, input.images, [&](Range images, Range next) {
      if (core.GradientNeedsInput()) activation.Forward(images, input, nullptr);
      Prefetch prefetch;
      prefetch.Add(given.dy, layer.in, images);
      if (wanted.dx != given.dz) prefetch.Add(wanted.dx, layer.in, images);
      for (const float* tensor : {layer.x, layer.shortcut}) prefetch.Add(tensor, layer.in, next);
      for (const float* tensor : {given.dz, given.z}) prefetch.Add(tensor, layer.out, next);
      core.Backward(input, images, dz, dinput ? &*dinput : nullptr, images.begin == own.begin, prefetch);
      if (dinput) activation.Backward(images, *dinput, given.dy, wanted.dx, wanted.dshortcut, sums[part]);
    });
    if (!own.Size()) std::fill_n(wanted.dkernel, size, 0);  // only an empty batch leaves a part no images
    else if (wanted.dkernel) core.TakeKernelGradient(part ? other_parts + (part - 1) * size : wanted.dkernel);
  });
  if (wanted.dscale) activation.NormGradients(sums, wanted);
  for (int part = 1; part < workers.parts; ++part) {
    const float* other = other_parts + (part - 1) * size;
    EachPanel(size, [other, to = wanted.dkernel](int64_t i, auto lanes) {
      lanes.Store(to + i, lanes.Load(to + i) + lanes.Load(other + i));
    });
  }
}

}  // namespace

void Forward(const Layer& whole, const Outputs& outputs, const Workers& workers) {
  const Layer layer = InRows(whole);
  auto run = [&](const auto& core) { RunForward(layer, core, outputs, workers); };
  if (layer.kind != Kind::kConvolution) return WithPooling(layer, run);
  WithConvolution(layer, Ceil(layer.in.images, workers.parts), workers, [&](auto convolution) {
    convolution.LoadKernel(false, workers);
    run(convolution);
  });
}

void Backward(const Layer& whole, const OutputGradients& given, const InputGradients& wanted, const Workers& workers) {
  const Layer layer = InRows(whole);
  if (!wanted.ReachInput() && !wanted.dkernel) return;
  auto run = [&](const auto& core) { RunBackward(layer, core, given, wanted, workers); };
  if (layer.kind != Kind::kConvolution) return WithPooling(layer, run);
  WithConvolution(layer, Ceil(layer.in.images, workers.parts), workers, [&](auto convolution) {
    convolution.wants_kernel_gradient = wanted.dkernel;
    if (wanted.ReachInput()) convolution.LoadKernel(true, workers);
    run(convolution);
  });
}

void KernelGradients(const Layer& layer, const float* dz, float* dkernels, const Workers& workers) {
  const Activation activation(layer);
  const OutputGradient gradient(layer.out, {nullptr, nullptr, dz});
  WithConvolution(layer, 1, workers, [&](auto convolution) {
    convolution.wants_kernel_gradient = true;
    workers.run([&](int part) {
      const Canvas input(convolution.layout, Use::kInput, 0);
      EachGroup(workers.Share(part, layer.in.images), 1, [&](Range image, Range) {
        Prefetch none;
        activation.Forward(image, input, nullptr);
        convolution.Backward(input, image, gradient, nullptr, true, none);
        convolution.TakeKernelGradient(dkernels + image.begin * layer.KernelSize());
      });
    });
  });
}

}  // namespace cifar10_estimator
