// A few images in cache, with a border around each, so that no window needs a test for an edge.
// Of a large image it holds a band of rows, which moves down the image.
#pragma once
#include "activation.h"

namespace cifar10_estimator {

// What the canvas holds at one time.
struct Group {
  Range images, rows;  // the rows are the output's
  Range OutputPixels(Shape out) const {
    return {(images.begin * out.rows + rows.begin) * out.columns,
            ((images.end - 1) * out.rows + rows.end) * out.columns};
  }
};

// The outputs that a layer works out at once.
struct TileShape {
  int64_t rows, columns;
};

struct CanvasLayout {
  const Layer& layer;
  int64_t images, band, rows;  // a band's rows of output, and the canvas's of input
  int64_t pixel_step, row_step, panel_step, image_step;

  // A group is to have about `tiles` tiles, or more if it stays small.
  // Each panel is an image of its own, unless the canvas is `dense`.
  CanvasLayout(const Layer& layer, TileShape tile, int64_t tiles, int64_t most_images, bool dense) : layer(layer) {
    const Shape in = layer.in, out = layer.out;
    const int64_t down = Ceil(out.rows, tile.rows), across = Ceil(out.columns, tile.columns);
    const int64_t columns = std::max((across * tile.columns - 1) * layer.stride + layer.size, layer.left + in.columns);
    const int64_t panels = dense ? 1 : Ceil(in.channels, kLanes);
    pixel_step = dense ? in.channels : kLanes, row_step = OddLines(columns * pixel_step);

    const int64_t that_fit = kFloats / (panels * row_step * tile.rows * layer.stride);
    const int64_t least = std::max(Ceil(tiles, across), Ceil(2 * (layer.size - 1), tile.rows * layer.stride));
    band = Ceil(down, Ceil(down, std::max(least, that_fit))) * tile.rows;
    const int64_t above_last = (Ceil(out.rows, band) - 1) * Advance();
    rows = std::max({(band - 1) * layer.stride + layer.size, layer.top + in.rows - above_last, Advance()});
    images = std::max<int64_t>(1, std::min(tiles / (down * across), most_images));
    panel_step = dense ? kLanes : OddLines(rows * row_step), image_step = dense ? rows * row_step : panels * panel_step;
  }

  int64_t Advance() const { return band * layer.stride; }
  bool HasBands() const { return band < layer.out.rows; }

  // Calls visit(a group, the next one), which is empty after the last.
  template <class Visit>
  void EachGroup(Range all, Visit visit) const {
    auto at = [&](int64_t image, int64_t row) {
      return Group{{image, std::min(image + images, all.end)}, {row, std::min(row + band, layer.out.rows)}};
    };
    for (Group group = at(all.begin, 0); group.images.Size() > 0;) {
      const Group next =
          group.rows.end < layer.out.rows ? at(group.images.begin, group.rows.end) : at(group.images.end, 0);
      visit(group, next);
      group = next;
    }
  }

  // Rows of the canvas: those that the band before did not have, and those that the next will not.
  Range NewRows(Group group) const { return {group.rows.begin ? rows - Advance() : 0, rows}; }
  Range DoneRows(Group group) const { return {0, group.rows.end < layer.out.rows ? Advance() : rows}; }

  // The image's row that is the canvas's first.
  int64_t Top(Group group) const { return group.rows.begin * layer.stride - layer.top; }

  Range InputPixels(Group group, Range own_rows) const {
    auto pixel = [&, in = layer.in](int64_t image, int64_t row) {
      return (image * in.rows + std::clamp<int64_t>(Top(group) + row, 0, in.rows)) * in.columns;
    };
    if (group.images.Size() <= 0) return {};
    return {pixel(group.images.begin, own_rows.begin), pixel(group.images.end - 1, own_rows.end)};
  }

 private:
  static constexpr int64_t kFloats = 1 << 15;  // an eighth of a second-level cache
};

class Canvas : public CanvasLayout {
 public:
  float* data;  // the first image's border. A vector may reach a little past either end

  Canvas(const CanvasLayout& layout, Use use, float border) : CanvasLayout(layout), border_(border) {
    const int64_t size = RoundUp(images * image_step + 2 * kLine, kLine);
    data = Scratch(use, size);
    Fill(data, size);
    data += kLine;
  }

  INLINE float* Panel(int64_t c) const { return data + uint64_t(c) / kLanes * panel_step; }

  // The groups come in order.
  void Load(Group group, const Activation& activation, Number* y) const {
    if (group.rows.begin) MoveUp();
    EachImage(group, NewRows(group), [&](Block block, View<float> view) {
      if (layer.Activates() || y || pixel_step != layer.in.channels) activation.Forward(block, view, y);
      else Copy(block, view);
    });
  }

  // On a canvas of gradients: calls take(block, view) for the rows that are complete. It must leave zeros there.
  template <class Take>
  void Unload(Group group, Take take) const {
    EachImage(group, DoneRows(group), take);
    if (group.rows.end == layer.out.rows) return;
    MoveUp(), FillRows({std::max(rows - Advance(), Advance()), rows});
  }

 private:
  template <class Visit>
  void EachStrip(Visit visit) const {
    for (float* strip = data; strip < data + image_step; strip += std::max(panel_step, rows * row_step)) visit(strip);
  }

  void Fill(float* at, int64_t count) const {
    const Vec border = Every(border_);
    for (int64_t i = 0; i < count; i += kLanes) Store(at + i, border);
  }

  void FillRows(Range own) const {
    if (own.Size() > 0) EachStrip([&](float* strip) { Fill(strip + own.begin * row_step, own.Size() * row_step); });
  }

  void MoveUp() const {
    const int64_t gone = Advance() * row_step, kept = rows * row_step - gone;
    EachStrip([=](float* strip) {
      for (int64_t i = 0; i < kept; i += kLanes) Store(strip + i, cifar10_estimator::Load(strip + gone + i));
    });
  }

  // Rows that are outside the image become border.
  template <class Visit>
  void EachImage(Group group, Range own, Visit visit) const {
    auto within = [&](int64_t row) { return std::clamp(row - Top(group), own.begin, own.end); };
    const Range inside{within(0), within(layer.in.rows)};
    if (HasBands()) FillRows({own.begin, inside.begin}), FillRows({inside.end, own.end});
    for (int64_t image = group.images.begin; inside.Size() && image < group.images.end; ++image) {
      float* corner =
          data + (image - group.images.begin) * image_step + inside.begin * row_step + layer.left * pixel_step;
      visit(Block{InputPixels({{image, image + 1}, group.rows}, inside), {0, layer.in.channels}, layer.in.columns},
            View<float>{corner, pixel_step, row_step, panel_step});
    }
  }

  // Whole vectors, however few the channels.
  void Copy(Block block, View<float> view) const {
    block.pixels.Times(pixel_step).EachPiece(block.row * pixel_step, [&](Range row) {
      EachPanel(row.Size(), [to = view.data, from = layer.x + row.begin](int64_t i, auto lanes) {
        lanes.Store(to + i, lanes.Load(from + i));
      });
      view.data += row_step;
    });
  }

  float border_;
};

}  // namespace cifar10_estimator
