// Matrix products, with the norm before and the bias, gate or residual after.
//
// An output adds up its inputs in one fixed order. Threads split rows and panels, never inputs.
#pragma once

#include "activations.h"
#include "panels.h"

namespace reprise::REPRISE_ISA {

using Totals = Floats[kTileVectors];

// A band of rows stays in the second-level cache while the weights stream past it.
constexpr int kBandBytes = 384 << 10, kMinBand = 8 * kTileRows, kMaxBand = 32 * kTileRows;

// Calls `narrow(row)` for each row, and then `multiply(panel, first row, rows)` for each band.
template <class Narrow, class Multiply>
void split_product(ThreadPool& pool, const PanelGrid& panels, int rows, size_t operand_bytes,
                   const Narrow& narrow, const Multiply& multiply) {
  pool.for_each_row(rows, 4, narrow);
  const int fitting = kBandBytes / (operand_bytes * panels.segments);
  // A narrow matrix on many threads needs more bands than the cache does.
  const int busy = min(ceil_div(4 * pool.threads(), panels.count), rows / (2 * kTileRows));
  const int bands = max(busy, ceil_div(rows, max(kMinBand, min(kMaxBand, fitting))));
  const int band = round_up(ceil_div(rows, bands), kTileRows);
  pool.run(ceil_div(rows, band) * panels.count, [&](int task) {
    const int first = task / panels.count * band;
    multiply(task % panels.count, first, min(band, rows - first));
  });
}

inline void prefetch_outputs(const Linear& op, const PanelGrid& panels, int panel, int first_row,
                             int rows) {
  for (int row = first_row; row < first_row + rows; ++row) {
    const size_t at = size_t(row) * op.out_width + panel * panels.outputs_each;
    prefetch(op.out + at, panels.outputs_each * sizeof(float));
    if (op.residual) prefetch(op.residual + at, panels.outputs_each * sizeof(float));
  }
}

// Gates a panel's results, which `neuron(row, vector)` gives, and adds them to the residual.
template <class Neuron>
REPRISE_INLINE void write_outputs(const Linear& op, const PanelGrid& panels, int panel,
                                  int first_row, int rows, const Neuron& neuron) {
  // Unlike the members of `op`, these cannot be changed by the stores below.
  const int outputs = panels.outputs, first = panel * panels.outputs_each, width = op.out_width;
  const int count = min(panels.outputs_each, outputs - first);
  const auto [gated, activation] = std::pair(op.matrix.gated, op.activation);
  const auto [out, residual] = std::pair(op.out, op.residual);
  for (int v = 0; v * kLanes < count; ++v) {
    const int output = first + v * kLanes;
    for (int row = 0; row < rows; ++row) {
      const size_t at = size_t(first_row + row) * width + output;
      Floats y = neuron(row, v);
      if (gated) y = gate_and_multiply(y, neuron(row, v + kTileVectors / 2), activation);
      if (residual) y += load_first(residual + at, outputs - output);
      store_first(out + at, y, outputs - output);
    }
  }
}

// One segment of one input row, narrowed. The scratch buffer holds them as [segment][row].
template <class Format>
struct Operand {
  typename Format::Value values[kSegment];
  float scale;
  int32_t correction;  // Winograd's, or what cancels the weights' bias in an 8-bit sum.
};

template <class Format>
size_t scratch_bytes(const Matrix& matrix, int rows) {
  return sizeof(Operand<Format>) * Panels<Format>(matrix).segments * rows;
}

template <class Format>
class Product {
 public:
  Product(const Linear& op, int rows)
      : op_(op),
        panels_(op.matrix),
        rows_(rows),
        operands_(reinterpret_cast<Operand<Format>*>(op.scratch)) {}

  void run(ThreadPool& pool) const {
    split_product(
        pool, panels_, rows_, sizeof(Operand<Format>), [&](int row) { narrow_row(row); },
        [&](int panel, int first, int rows) { multiply(panel, first, rows); });
  }

 private:
  static constexpr int kSegmentBytes = Panels<Format>::kSegmentBytes;

  void narrow_row(int row) const {
    const int inputs = op_.matrix.inputs;
    const float* in = op_.in + size_t(row) * op_.in_width;
    const Normed input(in, inputs, op_.norm);
    for (int segment = 0; segment < panels_.segments; ++segment) {
      const int size = panels_.segment_size(segment);
      Operand<Format>& operand = operands_[size_t(segment) * rows_ + row];
      prefetch(in + op_.in_width + segment * kSegment, size * sizeof(float));
      if (size <= 0) __builtin_unreachable();
      float x[kSegment];
      input.read(segment * kSegment, size, x);
      if constexpr (kEightBit<Format>) {
        hadamard(x, size);
        operand.scale = Format::scale(x, size, kInt8PairsSaturate);
      } else {
        operand.scale = Format::scale(x, size);
      }
      narrow<Format>(x, size, operand.scale, operand.values);
      if constexpr (kEightBit<Format>) {
        int sum = 0;
        for (int i = 0; i < size; ++i) sum += operand.values[i];
        operand.correction = -kInt8Bias * sum;
      } else if constexpr (Format::kWinograd) {
        operand.correction = row_correction<Format>(operand.values, size);
      }
    }
  }

  void multiply(int panel, int first, int rows) const {
    Totals totals[kMaxBand];
    std::memset(totals, 0, rows * sizeof(Totals));
    if (rows > kMemoryBoundRows) {
      sweep<1>(panel, first, rows, totals);
    } else {
      sweep<kWeightStreams>(panel, first, rows, totals);
    }
  }

  template <int Streams>
  void sweep(int panel, int first, int rows, Totals* totals) const {
    for (int segment = 0; segment < panels_.segments; ++segment) {
      const std::byte* weights = panels_.at(panel, segment * kSegment);
      const Operand<Format>* operands = operands_ + size_t(segment) * rows_ + first;
      const int rounds = panels_.segment_size(segment) / kPerLane<Format>;
      const bool last = segment == panels_.segments - 1;

      // The tiles share the work of fetching weights a segment ahead, so that the memory system is
      // evenly busy whether there is one row or a hundred.
      Prefetcher<Streams> ahead{
          .streams = {}, .stride = ceil_div(kPanelRowBytes / Streams, ceil_div(rows, kTileRows))};
      for (int stream = 0; stream < Streams; ++stream) {
        // Where a segment is too small to give each stream a page, they work on several.
        const int segments = kSegmentBytes < Streams * 4096 ? Streams - stream : 1;
        ahead.streams[stream] =
            weights + segments * kSegmentBytes + stream * rounds * kPanelRowBytes / Streams;
      }
      for_each_tile(rows, [&](int row, auto count) {
        if (last) prefetch_outputs(op_, panels_, panel, first + row, count);
        tile<count>(operands + row, weights, rounds, totals + row, ahead);
        if (last) finish(panel, first + row, count, totals + row);
      });
    }
  }

  template <int Rows, class Ahead>
  REPRISE_NOINLINE static void tile(const Operand<Format>* operands, const std::byte* weights,
                                    int rounds, Totals* totals, Ahead& shared) {
    typename Format::Sums sums[Rows][kTileVectors];
    const std::byte* columns[kTileVectors];
    REPRISE_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      columns[v] = weights + v * sizeof(Ints);
      REPRISE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        sums[r][v] = typename Format::Sums{};
        if constexpr (kEightBit<Format>) sums[r][v] = splat(operands[r].correction);
      }
    }
    if constexpr (Format::kWinograd)
      start_from_corrections<kWinogradVectors<Format>>(sums, operands,
                                                       weights - Panels<Format>::kCorrectionBytes);
    Ahead ahead = shared;  // A copy can live in registers.
    accumulate<Format, kWinogradVectors<Format>>(sums, operands, 0, columns, kPanelRowBytes, rounds,
                                                 ahead);
    shared.offset = ahead.offset;
    REPRISE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Floats scale = splat(operands[r].scale);
      REPRISE_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        totals[r][v] = fma(Format::total(sums[r][v]), scale, totals[r][v]);
      }
    }
  }

  REPRISE_NOINLINE void finish(int panel, int first_row, int rows, const Totals* totals) const {
    const auto& footer = panels_.footer(panel);
    write_outputs(op_, panels_, panel, first_row, rows, [&](int row, int v) {
      return fma(totals[row][v], load(footer.scales + v * kLanes),
                 load(footer.biases + v * kLanes));
    });
  }

  const Linear op_;
  const Panels<Format> panels_;
  const int rows_;
  Operand<Format>* const operands_;
};

template <class Format>
void linear(ThreadPool& pool, const Linear& op, int rows) {
  Product<Format>(op, rows).run(pool);
}

}  // namespace reprise::REPRISE_ISA
