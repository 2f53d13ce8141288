// The inner loops of products with quantized matrices, and the rounded activations that they read.
//
// Sums of codes times activations are exact integers, and the floats that scale them are added in
// one fixed order. There are two ways to scale, for the two ways in which checkpoints do.
#pragma once

#include "linear.h"
#include "quantized_panels.h"

namespace reprise::REPRISE_ISA {

// Asks for the weights that come later, some at each chunk of codes.
struct WeightStream {
  const std::byte* next;
  int bytes;

  REPRISE_INLINE void operator()() {
    REPRISE_ROLLED
    for (int at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(next + at, 0, kStreamLevel);
    next += bytes;
  }
};

// Rounds a group of activations. Returns their sums by pairs of places in a lane: those of the
// first two places in lane 0, and those of the other two in lane 2.
template <class Format, int Group>
REPRISE_INLINE Ints round_group(const float* x, float scale, typename Format::Value* to) {
  const float factor = scale > 1e-30f ? 1 / scale : 0;
  Floats totals{};
  for (int i = 0; i < Group; i += kLanes) {
    Format::narrow(to + i, load(x + i), factor);
    totals += Floats(Format::round(load(x + i), factor)) - kRounder;
  }
  totals += exchange<1>(totals);
  if constexpr (kLanes > 4) totals += exchange<4>(totals);
  if constexpr (kLanes > 8) totals += exchange<8>(totals);
  return __builtin_convertvector(totals, Ints);
}

// The sums of `Rounds` rounds of a chunk, from its round `first`. The chunk begins at input `at`.
// If the codes are `Centered`, a sum starts from its row's correction for that group.
template <class Codes, int Rounds, bool Centered, int Rows, class Operand>
REPRISE_INLINE void sum_rounds(Ints (&sums)[Rows][kTileVectors], const Operand* rows, unsigned at,
                               const std::byte* chunk, int first, Ints table) {
  using Format = typename Codes::Format;
  constexpr int kEach = kPerLane<Format>;
  if constexpr (Centered) {
    const unsigned group = (at + first * kEach) / (Rounds * kEach);
    for_each_sum<Rows>([&](int r, int v) { sums[r][v] = load_splat(rows[r].corrections + group); });
  }
  REPRISE_UNROLL
  for (int round = first; round < first + Rounds; ++round) {
    Ints b[kTileVectors];
    for_each_sum<1>(
        [&](int, int v) { b[v] = Codes::lanes(chunk + v * sizeof(Ints), round, table); });
    REPRISE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Ints a = load_splat(rows[r].values + at + round * kEach);
      for_each_sum<1>([&](int, int v) {
        const bool starts = !Centered && round == first;
        sums[r][v] = starts ? Format::product(a, b[v]) : Format::dot(sums[r][v], a, b[v]);
      });
    }
  }
}

// One segment of one input row, for any quantized matrix. Each group has a float scale of its own,
// here and in the weights.
template <class Format, int Group>
struct FloatScaled {
  static constexpr int kGroups = kSegment / Group;

  // The weights of one segment of a panel, but for their codes.
  struct Factors {
    void read(const QuantizedPanels& panels, const std::byte* segment, int size, int center) {
      panels.read_factors<Group>(segment, size, center, scales, offsets);
      groups = size / Group;
      has_offsets = panels.has_offsets(center);
    }

    GroupNumbers scales, offsets;
    int groups;
    bool has_offsets;
  };

  REPRISE_NOINLINE void set(const float* x, int size, int center, float magnified) {
    const int groups = size / Group;
    REPRISE_ROLLED
    for (int g = 0; g < groups; ++g, x += Group) {
      const float scale = Format::scale(x, Group);
      const Ints totals = round_group<Format, Group>(x, scale, values + g * Group);
      corrections[g] = kInt8Bias ? Format::correction(totals, center) : 0;
      scales[g] = scale / magnified;
      negated_sums[g] = -scale * float(totals[0] + totals[2]);
    }
  }

  template <class Codes, int Rows>
  REPRISE_NOINLINE static void tile(const FloatScaled* rows, const std::byte* chunk, Ints table,
                                    const Factors& factors, Totals* __restrict totals,
                                    WeightStream& shared) {
    constexpr int kRounds = Group / kPerLane<Format>, kChunkGroups = kChunkCodes / Group;
    const int groups = factors.groups;
    WeightStream stream = shared;  // A copy can live in registers.
    Ints sums[Rows][kTileVectors];
    for (int g = 0; g < groups; g += kChunkGroups, chunk += Codes::kBits * kPanelRowBytes) {
      stream();
      REPRISE_UNROLL
      for (int part = 0; part < kChunkGroups; ++part) {
        sum_rounds<Codes, kRounds, true>(sums, rows, g * Group, chunk, part * kRounds, table);
        for_each_sum<Rows>([&](int r, int v) {
          const Floats sum = Format::total(sums[r][v]) * rows[r].scales[g + part];
          totals[r][v] = fma(sum, factors.scales[g + part][v], totals[r][v]);
        });
      }
    }
    shared = stream;
    if (!factors.has_offsets) return;
    REPRISE_ROLLED
    for (int g = 0; g < groups; ++g) {
      for_each_sum<Rows>([&](int r, int v) {
        totals[r][v] = fma(splat(rows[r].negated_sums[g]), factors.offsets[g][v], totals[r][v]);
      });
    }
  }

  typename Format::Value values[kSegment];
  int32_t corrections[kGroups];
  float scales[kGroups], negated_sums[kGroups];
};

// The same for GGUF's K-quants, whose groups have 8-bit scales, and perhaps 8-bit minimums, under
// one float16 for the segment. With one scale for its activations, a whole segment is an exact
// integer. A sum takes `Rounds` rounds, and the codes are centered unless they have minimums.
template <class Format, int Group, int Rounds, bool Minimums>
struct IntegerScaled {
  static constexpr int kGroups = kSegment / Group;

  static bool suits(const Matrix& matrix) {
    const Quantization& q = matrix.quantization;
    bool suits =
        matrix.inputs % kSegment == 0 && q.scale_count == 2 && q.offset_count == 2 * Minimums;
    for (int f = 0; f < 2 + q.offset_count; ++f) {
      suits &= q.factors[f].encoding == (f % 2 ? Encoding::kInt8 : Encoding::kFloat16) &&
               q.factors[f].span == (f % 2 ? Group : kSegment);
    }
    return suits;
  }

  // They are read where they lie: a float16, and then an int8 for each group, once or twice.
  struct Factors {
    void read(const QuantizedPanels& panels, const std::byte* segment, int, int) {
      start = segment + panels.code_bytes(kSegment);
    }
    const std::byte* of(bool minimums) const {
      return start + minimums * (2 + kGroups) * kPanelWidth;
    }
    Floats half(bool minimums, int v) const { return load_float16(of(minimums) + 2 * v * kLanes); }
    Ints integers(bool minimums, int group, int v) const {
      return load_int8_as_int32(of(minimums) + (2 + group) * kPanelWidth + v * kLanes);
    }

    const std::byte* start;
  };

  REPRISE_NOINLINE void set(const float* x, int, int center, float) {
    scale = Format::scale(x, kSegment);
    REPRISE_ROLLED
    for (int g = 0; g < kGroups; ++g) {
      const Ints totals = round_group<Format, Group>(x + g * Group, scale, values + g * Group);
      corrections[g] = kInt8Bias ? Format::correction(totals, center) : 0;
      sums[g] = int16_t(totals[0] + totals[2]);
    }
  }

  template <class Codes, int Rows>
  REPRISE_NOINLINE static void tile(const IntegerScaled* rows, const std::byte* chunk, Ints table,
                                    Factors factors, Totals* __restrict totals,
                                    WeightStream& shared) {
    WeightStream stream = shared;
    Ints sums[Rows][kTileVectors], scaled[Rows][kTileVectors] = {}, scales[kTileVectors];
    REPRISE_ROLLED
    for (unsigned at = 0; at < kSegment;
         at += kChunkCodes, chunk += Codes::kBits * kPanelRowBytes) {
      stream();
      REPRISE_UNROLL
      for (int first = 0; first < kChunkCodes / 4; first += Rounds) {
        sum_rounds<Codes, Rounds, !Minimums>(sums, rows, at, chunk, first, table);
        for_each_sum<1>([&](int, int v) {
          scales[v] = Format::multiplier(factors.integers(false, (at + 4 * first) / Group, v));
        });
        for_each_sum<Rows>([&](int r, int v) {
          scaled[r][v] = Format::add_scaled(scaled[r][v], sums[r][v], scales[v]);
        });
      }
    }
    shared = stream;
    for_each_sum<Rows>([&](int r, int v) { sums[r][v] = Ints{}; });
    REPRISE_ROLLED
    for (int g = 0; g < kGroups * Minimums; g += 2) {
      for_each_sum<1>([&](int, int v) {
        const Words low = Words(factors.integers(true, g, v)),
                    high = Words(factors.integers(true, g + 1, v));
        scales[v] = Ints((low & 0xffff) | high << 16);
      });
      for_each_sum<Rows>([&](int r, int v) {
        sums[r][v] = dot_int16(sums[r][v], load_splat(rows[r].sums + g), scales[v]);
      });
    }
    for_each_sum<Rows>([&](int r, int v) {
      Floats y = FixedPoint::total(scaled[r][v]) * factors.half(false, v);
      if constexpr (Minimums) y = fma(-FixedPoint::total(sums[r][v]), factors.half(true, v), y);
      totals[r][v] = fma(y, splat(rows[r].scale), totals[r][v]);
    });
  }

  int8_t values[kSegment];
  int32_t corrections[kGroups];
  int16_t sums[kGroups];
  float scale;
};

}  // namespace reprise::REPRISE_ISA
