// The inner loop of every product: a few rows times a few vectors of columns, summed in registers.
#pragma once

#include <type_traits>

#include "winograd.h"

namespace reprise::REPRISE_ISA {

constexpr int kCacheLine = 64;

inline void prefetch(const void* start, int size) {
  for (int at = 0; at < size; at += kCacheLine) {
    __builtin_prefetch(static_cast<const std::byte*>(start) + at);
  }
}

// Asks for memory that will be needed soon, a little on each round of a loop that is busy anyway.
//
// A loop that waits for memory walks several streams at once, because a processor keeps more reads
// in flight for several pages than for one. A loop that waits for its multiplies walks one, and
// keeps it out of the first-level cache.
constexpr int kFirstLevel = 3, kSecondLevel = 2;  // As __builtin_prefetch numbers them.
#ifdef REPRISE_ZEN
// Zen 4 reads memory a third faster into the second level, and needs fewer streams for it.
constexpr int kStreamLevel = kSecondLevel, kWeightStreams = 2;
#else
constexpr int kStreamLevel = kFirstLevel, kWeightStreams = 4;
#endif
constexpr int kPageStreams = 4;
// Up to about this many rows, a product waits for memory and not for its multiplies.
constexpr int kMemoryBoundRows = kLanes * 3 / 2;

template <int Streams>
struct Prefetcher {
  const std::byte* streams[Streams];
  ptrdiff_t stride, offset = 0;

  REPRISE_INLINE void operator()() {
    REPRISE_UNROLL
    for (const std::byte* stream : streams)
      __builtin_prefetch(stream + offset, 0, Streams > 1 ? kStreamLevel : kSecondLevel);
    offset += stride;
  }
};

// Adds `rounds` lane products to each sum, in order. Row r's lanes are consecutive in
// `rows[r].values` from lane `first`; a vector of columns moves on by `stride` bytes a round.
template <class Format, int Rows, int Vectors, class Row, class Ahead>
REPRISE_INLINE void accumulate_plainly(typename Format::Sums (&sums)[Rows][Vectors],
                                       const Row* rows, int first,
                                       const std::byte* const (&columns)[Vectors], int stride,
                                       int rounds, Ahead& prefetch_more) {
  // Unrolled in the source, or further than this, the loop makes GCC shuffle its sums about.
#pragma GCC unroll 2
  for (ptrdiff_t round = 0; round < rounds; ++round) {
    prefetch_more();
    Ints b[Vectors];
    REPRISE_UNROLL
    for (int v = 0; v < Vectors; ++v) b[v] = load_columns<Format>(columns[v] + round * stride);
    REPRISE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Ints a = splat(load<int32_t>(rows[r].values + (first + round) * kPerLane<Format>));
      REPRISE_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = Format::dot(sums[r][v], a, b[v]);
    }
  }
}

// The same, but the first `Winograd` vectors' sums must have started from their corrections.
template <class Format, int Winograd, int Rows, int Vectors, class Row, class Ahead>
REPRISE_INLINE void accumulate(typename Format::Sums (&sums)[Rows][Vectors], const Row* rows,
                               int first, const std::byte* const (&columns)[Vectors], int stride,
                               int rounds, Ahead& prefetch_more) {
  if constexpr (Winograd == 0) {
    accumulate_plainly<Format>(sums, rows, first, columns, stride, rounds, prefetch_more);
  } else {
#pragma GCC unroll 1
    for (ptrdiff_t round = 0; round < rounds; round += 2) {
      prefetch_more();
      prefetch_more();
      Ints b0[Vectors], b1[Vectors];
      REPRISE_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        b0[v] = load<Ints>(columns[v] + round * stride);
        b1[v] = load<Ints>(columns[v] + (round + 1) * stride);
      }
      REPRISE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const auto* lanes = rows[r].values + (first + round) * kPerLane<Format>;
        const Ints a0 = splat(load<int32_t>(lanes));
        const Ints a1 = splat(load<int32_t>(lanes + kPerLane<Format>));
        REPRISE_UNROLL
        for (int v = Winograd; v < Vectors; ++v) sums[r][v] = Format::dot(sums[r][v], a0, b0[v]);
        REPRISE_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          sums[r][v] = v < Winograd ? Format::dot_winograd(sums[r][v], a0, a1, b0[v], b1[v])
                                    : Format::dot(sums[r][v], a1, b1[v]);
        }
      }
    }
  }
}

// Calls `body(row, vector)` for each sum of a tile, with the loops unrolled.
template <int Rows, class Body>
REPRISE_INLINE void for_each_sum(const Body& body) {
  REPRISE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    REPRISE_UNROLL
    for (int v = 0; v < kTileVectors; ++v) body(r, v);
  }
}

// Calls `body` with `count`, which is from 1 to Max, as a compile-time constant.
template <int Max, class Body>
REPRISE_INLINE void with_constant(int count, const Body& body) {
  if constexpr (Max > 1) {
    if (count < Max) return with_constant<Max - 1>(count, body);
  }
  body(std::integral_constant<int, Max>());
}

// Splits `rows` evenly into the fewest tiles and calls `body(first row, constant row count)`.
template <class Body>
REPRISE_INLINE void for_each_tile(int rows, const Body& body) {
  for (int row = 0, tiles = ceil_div(rows, kTileRows); tiles > 0; --tiles) {
    const int left = rows - row;
    const int count = left > tiles * (kTileRows - 1) ? kTileRows : ceil_div(left, tiles);
    with_constant<kTileRows>(count, [&](auto constant) { body(row, constant); });
    row += count;
  }
}

}  // namespace reprise::REPRISE_ISA
