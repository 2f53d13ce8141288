// How a weight matrix is laid out, and the packing of a checkpoint's weights into that layout.
//
// A neuron is one row of weights. Neurons are grouped into panels one tile wide. A panel is [inputs
// / per lane][neuron] lanes, then each neuron's scale and bias, so a product reads the whole matrix
// as one stream. In a gated matrix the first half of a panel holds gates and the second half their
// ups. For Winograd's inner product, each segment of a panel comes after a row of its corrections.
#pragma once

#include "../kernels.h"
#include "hadamard.h"
#include "tile.h"

namespace reprise::REPRISE_ISA {

constexpr int kPanelWidth = kTileVectors * kLanes;
constexpr int kPanelRowBytes = kPanelWidth * 4;

// A product walks the inputs a segment at a time. A segment of a panel fits the first-level cache,
// and a segment of an input row has a scale of its own.
constexpr int kSegment = 256;

template <class Format>
constexpr bool kEightBit = std::is_same_v<Format, Fixed8>;

template <class Format>
struct Panels {
  struct Footer {
    float scales[kPanelWidth], biases[kPanelWidth];
  };

  static constexpr int kCorrectionBytes = Format::kWinograd ? kPanelRowBytes : 0;
  static constexpr int kSegmentBytes =
      kCorrectionBytes + kSegment / kPerLane<Format> * kPanelRowBytes;

  explicit Panels(const Matrix& matrix)
      : depth(round_up(matrix.inputs, kRotationSize)),
        segments(ceil_div(depth, kSegment)),
        outputs_each(matrix.gated ? kPanelWidth / 2 : kPanelWidth),
        count(ceil_div(matrix.outputs, outputs_each)),
        bytes_each(size_t(depth / kPerLane<Format>) * kPanelRowBytes + segments * kCorrectionBytes +
                   sizeof(Footer)),
        base(matrix.panels) {}

  static size_t offset(int input) {
    return size_t(input / kSegment) * kSegmentBytes + kCorrectionBytes +
           input % kSegment / kPerLane<Format> * kPanelRowBytes;
  }
  int segment_size(int segment) const { return min(kSegment, depth - segment * kSegment); }
  std::byte* at(int panel, int input) const { return base + panel * bytes_each + offset(input); }
  Footer& footer(int panel) const {
    return reinterpret_cast<Footer*>(base + (panel + 1) * bytes_each)[-1];
  }

  const int depth, segments, outputs_each, count;
  const size_t bytes_each;
  std::byte* const base;
};

// What turns a lane of weights into the form that `dot` takes, and back.
template <class Format>
constexpr uint32_t kLaneFlip = kEightBit<Format> ? kInt8Bias * 0x01010101u : 0;

REPRISE_INLINE Floats decode(const std::byte* from, Encoding encoding) {
  if (encoding == Encoding::kFloat32) return load(from);
  const Words bits = Words(__builtin_convertvector(load<Shorts>(from), Ints)) << 16;
  if (encoding == Encoding::kBFloat16) return Floats(bits);
  const Words magnitude = (bits & 0x7fffffff) >> 3;
  const Words finite = Words(Floats(magnitude) * 0x1p112f);
  return Floats((magnitude < 0x0f800000 ? finite : magnitude | 0x7f800000) | (bits & 0x80000000));
}

// Reads one segment of a neuron's weights as floats, padded with zeros.
template <class Format>
void read_segment(const WeightRow& neuron, int inputs, int first, int size, float* to) {
  const int width = neuron.encoding == Encoding::kFloat32 ? 4 : 2;
  const auto* from = static_cast<const std::byte*>(neuron.weights) + size_t(first) * width;
  std::byte padded[kSegment * 4];
  if (first + size > inputs) {
    std::memset(padded, 0, sizeof padded);
    from = static_cast<std::byte*>(std::memcpy(padded, from, (inputs - first) * width));
  }
  for (int i = 0; i < size; i += kLanes) store(to + i, decode(from + i * width, neuron.encoding));
  if constexpr (kEightBit<Format>) hadamard(to, size);
}

template <class Format>
void pack_panel(const Matrix& matrix, const WeightRow* all, int panel) {
  const Panels<Format> panels(matrix);
  auto& footer = panels.footer(panel) = {};
  const WeightRow* neurons[kPanelWidth] = {};
  float x[kSegment];
  for (int column = 0; column < kPanelWidth; ++column) {
    const int output = panel * panels.outputs_each + column % panels.outputs_each;
    if (output >= matrix.outputs) continue;
    neurons[column] = all + output + column / panels.outputs_each * matrix.outputs;
    footer.biases[column] = neurons[column]->bias;
    float& scale = footer.scales[column] = Format::kFixedPoint ? 0 : 1;
    for (int s = 0; Format::kFixedPoint && s < panels.segments && scale == scale; ++s) {
      read_segment<Format>(*neurons[column], matrix.inputs, s * kSegment, panels.segment_size(s),
                           x);
      scale = max(scale, Format::scale(x, panels.segment_size(s)));
    }
  }
  for (int first = 0; first < kPanelWidth; first += kLanes) {
    typename Format::Value values[kLanes][kSegment] = {};
    for (int s = 0; s < panels.segments; ++s) {
      const int size = panels.segment_size(s);
      for (int i = 0; i < kLanes && neurons[first + i]; ++i) {
        read_segment<Format>(*neurons[first + i], matrix.inputs, s * kSegment, size, x);
        narrow<Format>(x, size, footer.scales[first + i], values[i]);
      }
      for (int input = 0; input < size; input += kLanes * kPerLane<Format>) {
        Floats square[kLanes];
        for (int i = 0; i < kLanes; ++i) square[i] = load(values[i] + input);
        transpose(square);
        std::byte* to = panels.at(panel, s * kSegment + input) + 4 * first;
        for (int i = 0; i < kLanes; ++i) {
          store(to + i * kPanelRowBytes, Words(square[i]) ^ kLaneFlip<Format>);
        }
      }
      if constexpr (Format::kWinograd) {
        std::byte* columns = panels.at(panel, s * kSegment) + 4 * first;
        store(columns - panels.kCorrectionBytes,
              column_corrections<Format>(Ints{}, columns, kPanelRowBytes, size / kPerLane<Format>));
      }
    }
  }
}

template <class Format>
void pack(ThreadPool& pool, const Matrix& matrix, const WeightRow* neurons) {
  pool.run(Panels<Format>(matrix).count,
           [&](int panel) { pack_panel<Format>(matrix, neurons, panel); });
}

template <class Format>
void unpack(const Matrix& matrix, int neuron, float* out) {
  const Panels<Format> panels(matrix);
  const int panel = neuron / kPanelWidth, column = neuron % kPanelWidth;
  const float scale = panels.footer(panel).scales[column];
  for (int first = 0; first < panels.depth; first += kRotationSize) {
    typename Format::Value values[kRotationSize];
    for (int i = 0; i < kRotationSize; i += kPerLane<Format>) {
      store(values + i,
            load<uint32_t>(panels.at(panel, first + i) + 4 * column) ^ kLaneFlip<Format>);
    }
    float x[kRotationSize];
    for (int i = 0; i < kRotationSize; ++i) x[i] = Format::widen(values[i]) * scale;
    if constexpr (kEightBit<Format>) hadamard(x, kRotationSize);
    std::memcpy(out + first, x, min(kRotationSize, matrix.inputs - first) * sizeof(float));
  }
}

template <class Format>
size_t matrix_bytes(const Matrix& matrix) {
  const Panels<Format> panels(matrix);
  return panels.count * panels.bytes_each;
}

}  // namespace reprise::REPRISE_ISA
