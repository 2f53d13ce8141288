// Loops that do nothing but multiply, or nothing but read: what the kernels are measured against.
#pragma once

#include "tile.h"

namespace reprise::REPRISE_ISA {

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
  auto none = [] {};
  int stride = 0, length = 64;  // Were these constants, the loop would be unlike the kernels'.
  asm("" : "+r"(stride), "+r"(length));
  for (int round = 0; round < rounds; ++round)
    accumulate<Format, kWinogradVectors<Format>>(sums, rows, 0, columns, stride, length, none);
  Floats total{};
  REPRISE_UNROLL
  for (int r = 0; r < kTileRows; ++r) {
    REPRISE_UNROLL
    for (int v = 0; v < kTileVectors; ++v) total += Format::total(sums[r][v]);
  }
  asm volatile("" : : "m"(total));
  return int64_t{rounds} * 64 * kTileRows * kTileVectors * kLanes * kPerLane<Format>;
}

// Several streams at once keep more reads in flight than one does.
inline void read(const std::byte* memory, size_t size) {
  constexpr int kStreams = 8, kAhead = 2048;
  const size_t length = size / kStreams / kCacheLine * kCacheLine;
  int32_t seen = 0;
  for (size_t at = 0; at < length; at += kCacheLine) {
    REPRISE_UNROLL
    for (int stream = 0; stream < kStreams; ++stream) {
      __builtin_prefetch(memory + stream * length + at + kAhead, 0, kStreamLevel);
      seen ^= load<int32_t>(memory + stream * length + at);
    }
  }
  asm volatile("" : : "r"(seen));
}

}  // namespace reprise::REPRISE_ISA
