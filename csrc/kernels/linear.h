// Matrix products, with the norm before and the bias, gate or residual after.
//
// An output adds up its inputs in one fixed order. Threads split rows and panels, never inputs.
#pragma once

#include "activations.h"
#include "panels.h"

namespace reprise::REPRISE_ISA {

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
    pool.run(ceil_div(rows_, kNarrowRows), [&](int task) {
      const int first = task * kNarrowRows;
      for (int row = first; row < min(rows_, first + kNarrowRows); ++row) narrow_row(row);
    });
    const int fitting = kBandBytes / (sizeof(Operand<Format>) * panels_.segments);
    const int bands = ceil_div(rows_, max(kMinBand, min(kMaxBand, fitting)));
    const int band = round_up(ceil_div(rows_, bands), kTileRows);
    pool.run(ceil_div(rows_, band) * panels_.count, [&](int task) {
      const int first = task / panels_.count * band;
      multiply(task % panels_.count, first, min(band, rows_ - first));
    });
  }

 private:
  static constexpr int kNarrowRows = 4;
  // A band of rows stays in the second-level cache while the weights stream past it.
  static constexpr int kBandBytes = 384 << 10, kMinBand = 8 * kTileRows, kMaxBand = 32 * kTileRows;
  static constexpr int kSegmentBytes = Panels<Format>::kSegmentBytes;
  using Totals = Floats[kTileVectors];

  void narrow_row(int row) const {
    const int inputs = op_.matrix.inputs;
    const float* in = op_.in + size_t(row) * inputs;
    const Normed input(in, inputs, op_.norm);
    for (int segment = 0; segment < panels_.segments; ++segment) {
      const int size = panels_.segment_size(segment);
      Operand<Format>& operand = operands_[size_t(segment) * rows_ + row];
      prefetch(in + inputs + segment * kSegment, size * sizeof(float));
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
        for (int r = row; last && r < row + count; ++r) prefetch_outputs(panel, first + r);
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

  void prefetch_outputs(int panel, int row) const {
    const size_t at = size_t(row) * op_.matrix.outputs + panel * panels_.outputs_each;
    prefetch(op_.out + at, panels_.outputs_each * sizeof(float));
    if (op_.residual) prefetch(op_.residual + at, panels_.outputs_each * sizeof(float));
  }

  void finish(int panel, int first_row, int rows, const Totals* totals) const {
    const auto& footer = panels_.footer(panel);
    const auto neuron = [&](int row, int v) {
      return fma(totals[row][v], load(footer.scales + v * kLanes),
                 load(footer.biases + v * kLanes));
    };
    const Linear op = op_;  // Unlike a member, this cannot be changed by the stores below.
    const int outputs = op.matrix.outputs, first = panel * panels_.outputs_each;
    for (int v = 0; v * kLanes < min(panels_.outputs_each, outputs - first); ++v) {
      const int output = first + v * kLanes;
      for (int row = 0; row < rows; ++row) {
        const size_t at = size_t(first_row + row) * outputs + output;
        Floats y = neuron(row, v);
        if (op.matrix.gated) y = activate(y, op.activation) * neuron(row, v + kTileVectors / 2);
        if (op.residual) y += load_first(op.residual + at, outputs - output);
        store_first(op.out + at, y, outputs - output);
      }
    }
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
