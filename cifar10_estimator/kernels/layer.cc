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

// One core is often a quarter slower than another. So each thread starts on a large part, and the small parts go to
// those that finish first. A small part must have `least_pixels` of output, to be worth its own sums.
std::vector<Range> Parts(const Layer& layer, int64_t group, int64_t least_pixels, const Workers& workers) {
  const int64_t images = layer.in.images, small = images / (8 * workers.threads) / group * group;
  const int small_parts = workers.threads > 1 && small * layer.out.Pixels() >= least_pixels ? 2 * workers.threads : 0;
  std::vector<Range> parts;
  for (int part = 0; part < workers.threads; ++part) parts.push_back(workers.Share(part, images - small_parts * small));
  for (int part = 0; part < small_parts; ++part) parts.push_back({parts.back().end, parts.back().end + small});
  return parts;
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

// Adds `count` arrays of `size` floats, which follow each other, to `sum`.
void AddTo(float* sum, const float* arrays, int64_t count, int64_t size, const Workers& workers) {
  workers.run(workers.threads, [=, &workers](int part) {
    const Range own = workers.Share(part, size);
    EachPanel(own.Size(), [=](int64_t i, auto lanes) {
      Vec value = lanes.Load(sum + own.begin + i);
      for (int64_t array = 0; array < count; ++array) value += lanes.Load(arrays + array * size + own.begin + i);
      lanes.Store(sum + own.begin + i, value);
    });
  });
}

template <class Core>
void RunForward(const Layer& layer, const Core& core, const Outputs& outputs, const Workers& workers) {
  const Activation activation(layer);
  const std::vector<Range> parts = Parts(layer, core.layout.images, 1, workers);
  std::vector<Moments> moments(parts.size(), Moments(layer.out));
  workers.run(parts.size(), [&](int part) {
    const Canvas input(core.layout, Use::kInput, Core::kBorder);
    EachGroup(parts[part], input.images, [&](Range images, Range next) {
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
  // Handing in a part's gradient of the kernel costs as much as some 70 pixels.
  const std::vector<Range> parts = Parts(layer, core.layout.images, wanted.dkernel ? 512 : 1, workers);
  std::vector<Activation::Sums> sums(parts.size(), Activation::Sums(layer.in.channels));
  const int64_t size = wanted.dkernel ? layer.KernelSize() : 0;
  float* const other_parts = Scratch(Use::kOtherParts, (parts.size() - 1) * size);
  workers.run(parts.size(), [&](int part) {
    const Canvas input(core.layout, Use::kInput, Core::kBorder);
    std::optional<Canvas> dinput;
    if (wanted.ReachInput()) dinput.emplace(core.layout, Use::kInputGradient, 0);
    const Range own = parts[part];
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
  if (size && parts.size() > 1) AddTo(wanted.dkernel, other_parts, parts.size() - 1, size, workers);
}

}  // namespace

void Forward(const Layer& whole, const Outputs& outputs, const Workers& workers) {
  const Layer layer = InRows(whole);
  auto run = [&](const auto& core) { RunForward(layer, core, outputs, workers); };
  if (layer.kind != Kind::kConvolution) return WithPooling(layer, run);
  WithConvolution(layer, Ceil(layer.in.images, workers.threads), workers, [&](auto convolution) {
    convolution.LoadKernel(false, workers);
    run(convolution);
  });
}

void Backward(const Layer& whole, const OutputGradients& given, const InputGradients& wanted, const Workers& workers) {
  const Layer layer = InRows(whole);
  if (!wanted.ReachInput() && !wanted.dkernel) return;
  auto run = [&](const auto& core) { RunBackward(layer, core, given, wanted, workers); };
  if (layer.kind != Kind::kConvolution) return WithPooling(layer, run);
  WithConvolution(layer, Ceil(layer.in.images, workers.threads), workers, [&](auto convolution) {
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
    workers.run(workers.threads, [&](int part) {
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
