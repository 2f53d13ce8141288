// How a quantized matrix is laid out, and the packing of a checkpoint's codes into that layout.
//
// A panel is its segments and then its biases. A segment is its codes, as [word][neuron], and then
// each factor's numbers, as [span][neuron], in the encoding that the checkpoint has them in. So a
// matrix takes about the bytes that it does in its file, and a product reads it as one stream.
#pragma once

#include "codes.h"

namespace reprise::REPRISE_ISA {

constexpr int kMaxSegmentGroups = kSegment / 16;
using GroupNumbers = Floats[kMaxSegmentGroups][kTileVectors];

struct QuantizedPanels : PanelGrid {
  explicit QuantizedPanels(const Matrix& matrix)
      : PanelGrid(matrix, kChunkCodes),
        q(matrix.quantization),
        segment_bytes(bytes_of(kSegment)),
        bytes_each(size_t(segments - 1) * segment_bytes + bytes_of(segment_size(segments - 1)) +
                   kPanelRowBytes),
        base(matrix.panels) {}

  int code_bytes(int size) const { return size / kChunkCodes * q.bits * kPanelRowBytes; }
  int factor_bytes(int factor, int size) const {
    const auto [encoding, span] = q.factors[factor];
    return ceil_div(size, span) * kPanelWidth * width_of(encoding);
  }
  int bytes_of(int size) const {
    int bytes = code_bytes(size);
    for (int f = 0; f < q.scale_count + q.offset_count; ++f) bytes += factor_bytes(f, size);
    return round_up(bytes, sizeof(Ints));
  }
  std::byte* at(int panel, int segment) const {
    return base + panel * bytes_each + size_t(segment) * segment_bytes;
  }
  float* biases(int panel) const {
    return reinterpret_cast<float*>(base + (panel + 1) * bytes_each) - kPanelWidth;
  }

  // Whether weight = scale * (code - center) needs an offset taken from it.
  bool has_offsets(int center) const { return q.offset_count || q.zero != center; }

  // A segment's scales and offsets, for each group of so many codes.
  template <int Group>
  REPRISE_NOINLINE void read_factors(const std::byte* segment, int size, int center,
                                     GroupNumbers& scales, GroupNumbers& offsets) const {
    const std::byte* numbers = segment + code_bytes(size);
    const int groups = size / Group;
    for (int f = 0; f < q.scale_count + q.offset_count; numbers += factor_bytes(f++, size)) {
      auto& products = f < q.scale_count ? scales : offsets;
      const bool first = f == 0 || f == q.scale_count;
      const int shift = __builtin_ctz(q.factors[f].span / Group);
      with_encoding(q.factors[f].encoding, [&](auto encoding) {
        constexpr int kBytes = kLanes * width_of(encoding);
        REPRISE_ROLLED
        for (int g = 0; g < groups; ++g) {
          REPRISE_UNROLL
          for (int v = 0; v < kTileVectors; ++v) {
            const Floats x = decode(numbers + ((g >> shift) * kTileVectors + v) * kBytes, encoding);
            products[g][v] = first ? x : products[g][v] * x;
          }
        }
      });
    }
    if (q.zero == center) return;
    REPRISE_ROLLED
    for (int g = 0; g < groups; ++g) {
      REPRISE_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        offsets[g][v] = fma(scales[g][v], splat(float(q.zero - center)),
                            q.offset_count ? offsets[g][v] : Floats{});
      }
    }
  }

  const Quantization q;
  const int segment_bytes;
  const size_t bytes_each;
  std::byte* const base;
};

// Adds a field's bits, moved up by `shift`, to one segment of a row's codes.
template <int Bits>
void read_field(const BitField& field, size_t row, int first, int count, int shift, uint8_t* to) {
  constexpr int kPerByte = 8 / Bits, kMask = (1 << Bits) - 1;
  const int block_codes = field.block_bytes * kPerByte, run = Bits == 8 ? 1 : field.run;
  for (int done = 0, codes; done < count; done += codes, to += codes) {
    const int within = (first + done) % block_codes;
    const uint8_t* from = field.data + row * field.row_stride +
                          (first + done) / block_codes * field.block_stride + within / kPerByte;
    codes = min(count - done, block_codes - within);
    if (run == 1) {
      for (int i = 0; i < codes / kPerByte; ++i) {
        for (int k = 0; k < kPerByte; ++k)
          to[i * kPerByte + k] |= (from[i] >> k * Bits & kMask) << shift;
      }
      continue;
    }
    for (int start = 0; start < codes; start += run * kPerByte, from += run) {
      for (int i = 0; i < run; i += 8) {
        const auto bytes = load<uint64_t>(from + i);
        for (int k = 0; k < kPerByte; ++k) {
          uint8_t* eight = to + start + k * run + i;
          store(eight, load<uint64_t>(eight) | (bytes >> k * Bits & kMask * 0x0101010101010101u)
                                                   << shift);
        }
      }
    }
  }
}

inline void pack_segment(const QuantizedPanels& panels, const QuantizedRow& neuron, int inputs,
                         int segment, std::byte* to, int column) {
  const Quantization& q = panels.q;
  const int first = segment * kSegment, size = panels.segment_size(segment);
  const int count = min(size, inputs - first);
  uint32_t rounds[kSegment / 4] = {};
  for (int f = 0, shift = 0; f < neuron.codes->field_count;
       shift += neuron.codes->fields[f++].bits) {
    const BitField& field = neuron.codes->fields[f];
    const auto read = field.bits == 1   ? read_field<1>
                      : field.bits == 2 ? read_field<2>
                      : field.bits == 4 ? read_field<4>
                                        : read_field<8>;
    read(field, neuron.row, first, count, shift, reinterpret_cast<uint8_t*>(rounds));
  }
  for (int i = 0; q.coding == Coding::kSigned && i < size / 4; ++i) rounds[i] ^= 0x80808080;
  for (int chunk = 0; chunk < size / kChunkCodes; ++chunk) {
    uint32_t words[8];
    to_words(rounds + 8 * chunk, q.bits, words);
    for (int i = 0; i < q.bits; ++i, to += kPanelRowBytes) store(to + 4 * column, words[i]);
  }
  for (int f = 0; f < q.scale_count + q.offset_count; to += panels.factor_bytes(f++, size)) {
    const int span = q.factors[f].span, spans = ceil_div(count, span);
    with_encoding(q.factors[f].encoding, [&](auto encoding) {
      constexpr int kWidth = width_of(encoding);
      const std::byte* from =
          neuron.codes->factors[f] + (neuron.row * ceil_div(inputs, span) + first / span) * kWidth;
      REPRISE_ROLLED
      for (int i = 0; i < spans; ++i) {
        std::memcpy(to + (i * kPanelWidth + column) * kWidth, from + i * kWidth, kWidth);
      }
    });
  }
}

inline void pack_quantized(ThreadPool& pool, const Matrix& matrix, const QuantizedRow* neurons) {
  const QuantizedPanels panels(matrix);
  pool.run(panels.count, [&](int panel) {
    std::memset(panels.at(panel, 0), 0, panels.bytes_each);
    for (int column = 0; column < kPanelWidth; ++column) {
      const int neuron = panels.neuron_at(panel, column);
      if (neuron < 0) continue;
      panels.biases(panel)[column] = neurons[neuron].bias;
      for (int s = 0; s < panels.segments; ++s) {
        pack_segment(panels, neurons[neuron], matrix.inputs, s, panels.at(panel, s), column);
      }
    }
  });
}

// What a kernel multiplies is this many times a code's value.
inline float magnification(const Quantization& q) { return q.coding == Coding::kE4M3 ? 64 : 1; }

// The 16 values of a table, as unsigned bytes, in each 16 bytes of a vector.
inline Ints table_of(const Quantization& q) {
  Octets table;
  for (size_t i = 0; i < sizeof table; ++i) table[i] = q.table[i % 16] + 128;
  return Ints(table);
}

inline void unpack_quantized(const Matrix& matrix, int neuron, float* out) {
  const QuantizedPanels panels(matrix);
  const int v = neuron % kPanelWidth / kLanes, lane = neuron % kLanes;
  for (int s = 0; s < panels.segments; ++s) {
    const std::byte* segment = panels.at(neuron / kPanelWidth, s);
    Ints lanes[kSegment / 2][kTileVectors];
    int center = 0, each = 0;
    with_codes(panels.q, [&]<class Codes>(Codes) {
      to_lanes<Codes>(segment, panels.segment_size(s), table_of(panels.q), lanes);
      center = Codes::kCenter;
      each = kPerLane<typename Codes::Format>;
    });
    GroupNumbers scales, offsets;
    panels.read_factors<16>(segment, panels.segment_size(s), center, scales, offsets);
    const int count = min(kSegment, matrix.inputs - s * kSegment);
    REPRISE_ROLLED
    for (int i = 0; i < count; ++i) {
      const int32_t bits = lanes[i / each][v][lane] >> i % each * 32 / each;
      const int code = each == 2 ? int16_t(bits) : int8_t(uint8_t(bits) - (kInt8Bias ? center : 0));
      float weight = code * scales[i / 16][v][lane] / magnification(panels.q);
      if (panels.has_offsets(center)) weight -= offsets[i / 16][v][lane];
      out[matrix.order ? matrix.order[s * kSegment + i] : s * kSegment + i] = weight;
    }
  }
}

inline size_t quantized_bytes(const Matrix& matrix) {
  const QuantizedPanels panels(matrix);
  return panels.count * panels.bytes_each;
}

}  // namespace reprise::REPRISE_ISA
