// A few images in cache, with a border around each, so that no window needs a test for an edge.
#pragma once
#include "layer.h"
#include "simd.h"

namespace cifar10_estimator {

struct CanvasLayout {
  int64_t images, pixel_step, row_step, panel_step, image_step, corner;

  // `rows` and `columns` say how far the windows reach. Each panel is an image of its own, unless `dense`.
  CanvasLayout(const Layer& layer, int64_t images, int64_t rows, int64_t columns, bool dense) : images(images) {
    rows = std::max(rows, layer.top + layer.in.rows);
    columns = std::max(columns, layer.left + layer.in.columns);
    pixel_step = dense ? layer.in.channels : kLanes;
    row_step = OddLines(columns * pixel_step);
    panel_step = dense ? kLanes : OddLines(rows * row_step);
    image_step = dense ? rows * row_step : Ceil(layer.in.channels, kLanes) * panel_step;
    corner = layer.top * row_step + layer.left * pixel_step;
  }
};

struct Canvas : CanvasLayout {
  float* data;  // the first image's border. A vector may reach a little past either end

  Canvas(const CanvasLayout& layout, Use use, float border) : CanvasLayout(layout) {
    const int64_t size = images * image_step + 2 * kLine;
    data = Scratch(use, size);
    std::fill_n(data, size, border);
    data += kLine;
  }
  INLINE float* Panel(int64_t c) const { return data + uint64_t(c) / kLanes * panel_step; }
  // Within the border.
  INLINE float* Row(int64_t image, int64_t row, int64_t c) const {
    return Panel(c) + image * image_step + row * row_step + corner;
  }
};

}  // namespace cifar10_estimator
