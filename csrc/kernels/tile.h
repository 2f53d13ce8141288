// The inner loop of every product: a few rows times a few vectors of columns, summed in registers.
#pragma once

#include <type_traits>

#include "formats.h"

namespace reprise::REPRISE_ISA {

constexpr int kCacheLine = 64;

// Asks for memory that will be needed soon, a little on each round of a loop that is busy anyway.
template <int LinesPerRound>
struct Prefetch {
  const std::byte* next;
  int stride;

  REPRISE_INLINE void operator()() {
    REPRISE_UNROLL
    for (int line = 0; line < LinesPerRound; ++line, next += stride) __builtin_prefetch(next, 0, 2);
  }
};

// Adds `rounds` lane products to each sum, in order. Row r's lanes are consecutive in
// `rows[r].values` from lane `first`; a vector of columns moves on by `stride` bytes a round.
template <class Format, int Rows, int Vectors, class Row, class Ahead>
REPRISE_INLINE void accumulate(typename Format::Sums (&sums)[Rows][Vectors], const Row* rows,
                               int first, const std::byte* const (&columns)[Vectors], int stride,
                               int rounds, Ahead& prefetch) {
#pragma GCC unroll 2
  for (ptrdiff_t round = 0; round < rounds; ++round) {
    prefetch();
    Ints b[Vectors];
    REPRISE_UNROLL
    for (int v = 0; v < Vectors; ++v) b[v] = load<Ints>(columns[v] + round * stride);
    REPRISE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Ints a = splat(load<int32_t>(rows[r].values + (first + round) * kPerLane<Format>));
      REPRISE_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = Format::dot(sums[r][v], a, b[v]);
    }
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

template <class Format>
int64_t spin(int rounds) {
  typename Format::Sums sums[kTileRows][kTileVectors] = {};
  struct {
    typename Format::Value values[64 * kPerLane<Format>];
  } rows[kTileRows] = {};
  alignas(kCacheLine) std::byte zeros[kTileVectors][sizeof(Ints)] = {};
  const std::byte* columns[kTileVectors];
  for (int v = 0; v < kTileVectors; ++v) columns[v] = zeros[v];
  // The empty statements hide the operands from the compiler and make it keep the results.
  asm volatile("" : : "r"(rows), "r"(zeros) : "memory");
  Prefetch<0> none{};
  for (int round = 0; round < rounds; ++round)
    accumulate<Format>(sums, rows, 0, columns, 0, 64, none);
  Floats total{};
  REPRISE_UNROLL
  for (int r = 0; r < kTileRows; ++r) {
    REPRISE_UNROLL
    for (int v = 0; v < kTileVectors; ++v) total += Format::total(sums[r][v]);
  }
  asm volatile("" : : "m"(total));
  return int64_t{rounds} * 64 * kTileRows * kTileVectors * kLanes * kPerLane<Format>;
}

}  // namespace reprise::REPRISE_ISA
