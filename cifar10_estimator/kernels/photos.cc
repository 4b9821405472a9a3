// Photos, as plain C functions that run without the interpreter lock. They give the very pixels that Pillow and
// NumPy do, so a batch is the same with or without them. For that, compile with -ffp-contract=off.
#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "tensorflow/core/lib/jpeg/jpeg_mem.h"

namespace {

constexpr int kChannels = 3;
constexpr int kBits = 22;  // of the fixed-point weights, as in Pillow
constexpr int kLowBits = 11;
constexpr int kMargin = 4;  // the decoder interpolates colours otherwise at the edge of a crop
constexpr int kSlack = 32;  // bytes after each row, which vectors may read and write
constexpr size_t kMostKeptBytes = 1 << 23;

// Two taps' weights, each cut into two 16-bit parts, so that one multiply-add takes both taps.
struct TapPair {
  int16_t high[2], low[2];
};

// Eight weighted sums.
struct Sums {
  __m256i high = _mm256_setzero_si256(), low = _mm256_set1_epi32(1 << (kBits - 1));

  static __m256i Spread(const int16_t (&pair)[2]) {
    int32_t both;
    std::memcpy(&both, pair, sizeof both);
    return _mm256_set1_epi32(both);
  }
  // `values` has the two taps' 16-bit values side by side.
  void Add(__m256i values, const TapPair& weights) {
    high = _mm256_add_epi32(high, _mm256_madd_epi16(values, Spread(weights.high)));
    low = _mm256_add_epi32(low, _mm256_madd_epi16(values, Spread(weights.low)));
  }
  __m256i Rounded() const { return _mm256_srai_epi32(_mm256_add_epi32(_mm256_slli_epi32(high, kLowBits), low), kBits); }
};

__m256i Load(const uint8_t* bytes) { return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes)); }

__m256i LoadHalves(const uint8_t* low, const uint8_t* high) {
  return _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(high), reinterpret_cast<const __m128i*>(low));
}

// The same byte shuffle in both halves. -1 gives zero.
template <int... kBytes>
__m256i Shuffle(__m256i vector) {
  alignas(16) static constexpr int8_t kOrder[16] = {kBytes...};
  static_assert(sizeof...(kBytes) == 16);
  return _mm256_shuffle_epi8(vector, _mm256_broadcastsi128_si256(*reinterpret_cast<const __m128i*>(kOrder)));
}

double Tent(double x) { return std::max(0.0, 1 - x); }

// Keys's, with a = -0.5.
double Cubic(double x) { return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0; }

// With anti-aliasing, along one axis: output i is a weighted sum of `taps` inputs from first[i] on.
struct Filter {
  int taps = 1, pairs;
  std::vector<int> first;
  std::vector<TapPair> weights;

  Filter(int inputs, float from, float to, int outputs, bool is_cubic) : first(outputs) {
    const double step = static_cast<double>(to - from) / outputs, slope = 1 / std::max(step, 1.0);
    const double radius = std::max(step, 1.0) * (is_cubic ? 2 : 1);
    const auto curve = is_cubic ? Cubic : Tent;
    const auto centre = [&](int i) { return from + (i + 0.5) * step; };
    const auto edge = [&](double place) { return std::clamp(static_cast<int>(place + 0.5), 0, inputs); };
    for (int i = 0; i < outputs; ++i) taps = std::max(taps, edge(centre(i) + radius) - edge(centre(i) - radius));
    pairs = (taps + 1) / 2;
    weights.resize(static_cast<size_t>(outputs) * pairs);
    for (int i = 0; i < outputs; ++i) {
      const int begin = edge(centre(i) - radius), end = edge(centre(i) + radius);
      const auto height = [&](int input) { return curve(std::abs((input - centre(i) + 0.5) * slope)); };
      double total = 0;
      for (int input = begin; input < end; ++input) total += height(input);
      first[i] = std::min(begin, inputs - taps);
      for (int input = begin; input < end && total > 0; ++input) {
        const double share = height(input) / total;
        const int tap = input - first[i], weight = std::copysign(0.5, share) + share * (1 << kBits);
        weights[i * pairs + tap / 2].high[tap % 2] = weight >> kLowBits;
        weights[i * pairs + tap / 2].low[tap % 2] = weight & ((1 << kLowBits) - 1);
      }
    }
  }

  int Begin() const { return first.front(); }
  int End() const { return first.back() + taps; }
};

// Rows of pixels, of which the first is at (left, top) in the photo.
struct Part {
  int left, top, columns, rows;
  uint8_t* bytes;

  // Each thread keeps its storage for the next photo, as fresh pages cost more than resampling does.
  Part(int left, int top, int columns, int rows, std::vector<uint8_t>& storage)
      : left(left), top(top), columns(columns), rows(rows) {
    storage.resize(std::max(storage.size(), static_cast<size_t>(rows) * Stride()));
    bytes = storage.data();
  }

  int Stride() const { return columns * kChannels + kSlack; }
  // Past the last row, it is the last.
  uint8_t* Row(int y) const { return bytes + static_cast<size_t>(std::min(y - top, rows - 1)) * Stride(); }
};

// Four rows at a time, one in each half of two vectors.
template <int kPairs>  // 0 for any number; the others are unrolled
void ResampleRows(const Part& in, const Filter& filter, const Part& out, int y) {
  const int pairs = kPairs ? kPairs : filter.pairs, left = in.left;
  const uint8_t* const rows[] = {in.Row(y), in.Row(y + 1), in.Row(y + 2), in.Row(y + 3)};
  uint8_t* const results[] = {out.Row(y), out.Row(y + 1), out.Row(y + 2), out.Row(y + 3)};
  const TapPair* weights = filter.weights.data();
  int to = 0;
  for (const int first : filter.first) {
    Sums sums[2];
    for (int pair = 0, from = (first - left) * kChannels; pair < pairs; ++pair, ++weights, from += 2 * kChannels)
      for (int half = 0; half < 2; ++half) {
        const __m256i pixels = LoadHalves(rows[half] + from, rows[half + 2] + from);
        sums[half].Add(Shuffle<0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1>(pixels), *weights);
      }
    const __m256i words = _mm256_packus_epi32(sums[0].Rounded(), sums[1].Rounded());
    const __v8si pixels = __v8si(_mm256_packus_epi16(words, words));
    const int32_t each[] = {pixels[0], pixels[1], pixels[4], pixels[5]};
    for (int row = 0; row < 4; ++row) std::memcpy(results[row] + to, &each[row], 4);  // the next covers the fourth byte
    to += kChannels;
  }
}

Part ResampleAcross(const Part& in, const Filter& filter, std::vector<uint8_t>& storage) {
  constexpr decltype(&ResampleRows<0>) kByPairs[] = {ResampleRows<0>, ResampleRows<1>, ResampleRows<2>,
                                                     ResampleRows<3>};
  const auto resample = kByPairs[filter.pairs < std::size(kByPairs) ? filter.pairs : 0];
  const Part out(0, in.top, filter.first.size(), in.rows, storage);
  for (int y = in.top; y < in.top + in.rows; y += 4) resample(in, filter, out, y);
  return out;
}

Part ResampleDown(const Part& in, const Filter& filter, std::vector<uint8_t>& storage) {
  const Part out(in.left, 0, in.columns, filter.first.size(), storage);
  const __m256i zero = _mm256_setzero_si256();
  const int pairs = filter.pairs, line = in.columns * kChannels;
  std::vector<const uint8_t*> rows(2 * pairs);
  for (int y = 0; y < out.rows; ++y) {
    for (int tap = 0; tap < 2 * pairs; ++tap) rows[tap] = in.Row(filter.first[y] + tap);
    const TapPair* weights = &filter.weights[y * pairs];
    uint8_t* result = out.Row(y);
    for (int i = 0; i < line; i += 32) {
      Sums sums[4];
      for (int pair = 0; pair < pairs; ++pair) {
        const __m256i upper = Load(rows[2 * pair] + i), lower = Load(rows[2 * pair + 1] + i);
        const __m256i both[] = {_mm256_unpacklo_epi8(upper, lower), _mm256_unpackhi_epi8(upper, lower)};
        for (int half = 0; half < 2; ++half) {
          sums[2 * half].Add(_mm256_unpacklo_epi8(both[half], zero), weights[pair]);
          sums[2 * half + 1].Add(_mm256_unpackhi_epi8(both[half], zero), weights[pair]);
        }
      }
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(result + i),
                          _mm256_packus_epi16(_mm256_packus_epi32(sums[0].Rounded(), sums[1].Rounded()),
                                              _mm256_packus_epi32(sums[2].Rounded(), sums[3].Rounded())));
    }
  }
  return out;
}

thread_local std::vector<uint8_t> one, other;

// `part` is stored in `one`. The width and height are the whole photo's.
void Resample(const Part& part, const Filter& across, const Filter& down, int width, int height, uint8_t* out) {
  const int rows = down.first.size(), columns = across.first.size();
  // Each pass rounds, so their order matters. This is how Pillow 13 chooses it.
  const Part result = height - rows > std::max(0, 2 * (width - columns))
                          ? ResampleAcross(ResampleDown(part, down, other), across, one)
                          : ResampleDown(ResampleAcross(part, across, other), down, one);
  for (int y = 0; y < rows; ++y) out = std::copy_n(result.Row(y), columns * kChannels, out);
}

void ReleaseIfLarge() {
  if (one.size() + other.size() > kMostKeptBytes) std::vector<uint8_t>().swap(one), std::vector<uint8_t>().swap(other);
}

}  // namespace

// Decodes only what the box needs, and resamples it into out[rows][columns][3]. False if the file cannot be decoded.
extern "C" bool CutOutJpeg(const char* file, int bytes, int width, int height, float left, float top, float right,
                           float bottom, uint8_t* out, int rows, int columns, bool is_cubic) {
  const Filter across(width, left, right, columns, is_cubic), down(height, top, bottom, rows, is_cubic);
  tensorflow::jpeg::UncompressFlags flags;
  flags.components = kChannels;
  flags.dct_method = JDCT_ISLOW;
  flags.crop = true;
  flags.crop_x = std::max(0, across.Begin() - kMargin);
  flags.crop_y = std::max(0, down.Begin() - kMargin);
  flags.crop_width = std::min(width, across.End() + kMargin) - flags.crop_x;
  flags.crop_height = std::min(height, down.End() + kMargin) - flags.crop_y;
  const Part part(flags.crop_x, flags.crop_y, flags.crop_width, flags.crop_height, one);
  flags.stride = part.Stride();
  const auto place = [&](int w, int h, int) { return w == part.columns && h == part.rows ? part.bytes : nullptr; };
  const bool is_whole = tensorflow::jpeg::Uncompress(file, bytes, flags, nullptr, place);
  if (is_whole) Resample(part, across, down, width, height, out);
  ReleaseIfLarge();
  return is_whole;
}

// The same from pixels[height][width][3].
extern "C" void CutOutPixels(const uint8_t* pixels, int width, int height, float left, float top, float right,
                             float bottom, uint8_t* out, int rows, int columns, bool is_cubic) {
  const Filter across(width, left, right, columns, is_cubic), down(height, top, bottom, rows, is_cubic);
  // A copy, as vectors read past the end of a row.
  const Part part(across.Begin(), down.Begin(), across.End() - across.Begin(), down.End() - down.Begin(), one);
  for (int y = part.top; y < part.top + part.rows; ++y)
    std::copy_n(pixels + (static_cast<size_t>(y) * width + part.left) * kChannels, part.columns * kChannels, part.Row(y));
  Resample(part, across, down, width, height, out);
  ReleaseIfLarge();
}
