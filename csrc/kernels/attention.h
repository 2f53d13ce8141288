// Paged attention.
//
// A query takes its keys in chunks that start at fixed positions, with a running softmax, and a key
// that it may not see adds an exact zero. So its result is the same in a prefill and in a decode,
// and in any company. Neighbouring queries whose sequences hold a chunk in the same blocks go
// through it together, so a shared prefix is read once for all of them.
#pragma once

#include "pages.h"

namespace reprise::REPRISE_ISA {

constexpr int kChunk = 128;
constexpr int kChunkPages = kChunk / kPageTokens;
constexpr int kMaxQueries = 96;  // In one task.

// One head of one token, and its running softmax.
template <class Format>
struct Query {
  typename Format::Value values[kMaxHeadDim];
  Floats out[kMaxHeadDim / kLanes];
  Floats mass;
  float scale, peak;
  const int32_t* table;
  int first, last;  // The positions that it sees.
};

// A query's attention to each key of a chunk.
template <class Format>
struct Weights {
  typename Format::Value values[kChunk];
  float scale;
  float decay;  // What the earlier chunks' sums shrink by.
};

// The attention of some queries that share a KV head.
template <class Format>
class HeadAttention {
 public:
  HeadAttention(const Attention& op, int head) : op_(op), pages_(op.cache), head_(head) {}

  // The head's queries are numbered token by token.
  void run(const Place* places, int first, int count) const {
    const int group = op_.query_heads / op_.cache.heads, dim = op_.cache.head_dim;
    const auto offset = [&](int i) {
      return (size_t(i / group) * op_.query_heads + head_ * group + i % group) * dim;
    };
    Query<Format> queries[kMaxQueries];
    int begin = INT32_MAX, end = 0;
    for (int i = 0; i < count; ++i) {
      start(queries[i], op_.queries + offset(first + i), places[(first + i) / group]);
      begin = min(begin, queries[i].first / kChunk * kChunk);
      end = max(end, queries[i].last + 1);
    }
    for (int base = begin; base < end; base += kChunk) {
      for (int i = 0, j; i < count; i = j) {
        j = i + 1;
        if (!sees(queries[i], base)) continue;
        while (j < count && sees(queries[j], base) && share(queries[j - 1], queries[j], base)) ++j;
        attend(queries + i, j - i, base);
      }
    }
    for (int i = 0; i < count; ++i) {
      const float factor = 1 / sum_of(queries[i].mass);
      float* out = op_.out + offset(first + i);
      for (int d = 0; d < dim; d += kLanes) {
        store_first(out + d, queries[i].out[d / kLanes] * factor, dim - d);
      }
    }
  }

 private:
  using Sums = typename Format::Sums;
  using Chunk = const std::byte* [kChunkPages];
  using Scores = Floats[kChunk / kLanes];
  static constexpr int kPageVectors = kPageTokens / kLanes;

  void start(Query<Format>& query, const float* in, Place place) const {
    float x[kMaxHeadDim];
    Normed(in, op_.cache.head_dim, {}).read(0, pages_.dim, x);
    const float scale = Format::scale(x, pages_.dim);
    narrow<Format>(x, pages_.dim, scale, query.values);
    query.scale = scale * kLog2E / std::sqrt(float(op_.cache.head_dim));
    query.peak = -INFINITY;
    query.mass = Floats{};
    std::memset(query.out, 0, pages_.dim * sizeof(float));
    query.table = place.table;
    query.first = max(0, place.position - op_.window + 1);
    query.last = place.position;
  }

  static bool sees(const Query<Format>& query, int base) {
    return query.last >= base && query.first < base + kChunk;
  }

  bool share(const Query<Format>& a, const Query<Format>& b, int base) const {
    if (a.table == b.table) return true;
    const int last = base + kChunk - 1, size = op_.cache.block_size;
    if (min(a.last, b.last) < last) return false;
    for (int block = base / size; block <= last / size; ++block) {
      if (a.table[block] != b.table[block]) return false;
    }
    return true;
  }

  static int last_of(const Query<Format>* queries, int count) {
    int last = 0;
    for (int i = 0; i < count; ++i) last = max(last, queries[i].last);
    return last;
  }

  // Pages past `last` repeat the one that holds it. Their keys are masked.
  void locate(const int32_t* table, int base, int last, Chunk& chunk) const {
    for (int page = 0; page < kChunkPages; ++page) {
      chunk[page] = pages_.find(table, min(base + page * kPageTokens, last), op_.layer, head_);
    }
  }

  void attend(Query<Format>* queries, int count, int base) const {
    const int last = last_of(queries, count);
    Chunk chunk, next;
    locate(queries->table, base, last, chunk);
    locate(queries->table, base + kChunk, queries->last, next);
    for_each_tile(count, [&](int row, auto rows) {
      const int keys = min(kChunk, last_of(queries + row, rows) + 1 - base);
      tile<rows>(queries + row, chunk, row == 0 ? next : chunk, base, ceil_div(keys, kPageTokens));
    });
  }

  template <int Rows>
  __attribute__((noinline)) void tile(Query<Format>* queries, const Chunk& chunk, const Chunk& next,
                                      int base, int pages) const {
    Scores scores[Rows];
    for (int v = 0; v < pages * kPageVectors; v += kTileVectors) {
      score<Rows>(queries, chunk, v, scores);
    }
    Weights<Format> weights[Rows];
    soften<Rows>(queries, chunk, base, pages * kPageVectors, scores, weights);
    for (int v = 0, vectors = pages_.dim / kLanes; v < vectors; v += kTileVectors) {
      with_constant<kTileVectors>(vectors - v, [&](auto width) {
        blend<Rows, width>(queries, weights, chunk, next, pages, v);
      });
    }
  }

  // The address of the v-th vector of a chunk's per-token data that starts at `offset` in a page.
  static const std::byte* at(const Chunk& chunk, int offset, unsigned v) {
    return chunk[v / kPageVectors] + offset + v % kPageVectors * sizeof(Floats);
  }

  // Scores a tile's width of keys, from vector `first` on.
  template <int Rows>
  REPRISE_INLINE void score(const Query<Format>* queries, const Chunk& chunk, int first,
                            Scores* scores) const {
    Sums sums[Rows][kTileVectors] = {};
    const std::byte* keys[kTileVectors];
    REPRISE_UNROLL
    for (int v = 0; v < kTileVectors; ++v) keys[v] = at(chunk, 0, first + v);
    Prefetch<0> none{};
    accumulate<Format>(sums, queries, 0, keys, kPageTokens * 4, pages_.dim / kPerLane<Format>,
                       none);
    REPRISE_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      const Floats scales = load(keys[v] + pages_.key_scales_at);
      REPRISE_UNROLL
      for (int r = 0; r < Rows; ++r) scores[r][first + v] = Format::total(sums[r][v]) * scales;
    }
  }

  // Turns scores into weights, and moves each query's running softmax on.
  template <int Rows>
  REPRISE_INLINE void soften(Query<Format>* queries, const Chunk& chunk, int base, int vectors,
                             Scores* scores, Weights<Format>* weights) const {
    Floats peaks[Rows], masses[Rows] = {}, lengths[Rows] = {};
    for (int r = 0; r < Rows; ++r) {
      const Query<Format>& query = queries[r];
      const bool whole = query.first <= base && query.last >= base + kChunk - 1;
      Floats peak = splat(query.peak);
      for (int v = 0; v < vectors; ++v) {
        Floats x = scores[r][v] * query.scale;
        if (!whole) {
          const Ints positions = base + v * kLanes + lane_numbers();
          x = (positions >= query.first) & (positions <= query.last) ? x : splat(-INFINITY);
        }
        scores[r][v] = x;
        peak = max(peak, x);
      }
      peaks[r] = splat(max_of(peak));
    }
    for (int v = 0; v < vectors; ++v) {
      const Floats value_scales = load(at(chunk, pages_.value_scales_at, v));
      REPRISE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        Floats weight = exp2(scores[r][v] - peaks[r]);
        masses[r] += weight;
        if constexpr (Format::kFixedPoint) lengths[r] += weight *= value_scales;
        scores[r][v] = weight;
      }
    }
    REPRISE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      Query<Format>& query = queries[r];
      const Floats decay = exp2(query.peak - peaks[r]);
      query.mass = fma(query.mass, decay, masses[r]);
      query.peak = peaks[r][0];
      weights[r].decay = decay[0];
      // Fixed-point weights add up to under 2^15, so no blend of 16-bit values overflows.
      weights[r].scale = Format::kFixedPoint ? sum_of(lengths[r]) * (1.0f / 32700) : 1;
      narrow<Format>(reinterpret_cast<const float*>(scores[r]), vectors * kLanes, weights[r].scale,
                     weights[r].values);
    }
  }

  // Adds the chunk's weighted values to `Vectors` vectors of each query's output.
  template <int Rows, int Vectors>
  REPRISE_INLINE void blend(Query<Format>* queries, const Weights<Format>* weights,
                            const Chunk& chunk, const Chunk& next, int pages, int first) const {
    constexpr int kRounds = kPageTokens / kPerLane<Format>;
    Sums sums[Rows][Vectors] = {};
    for (int page = 0; page < pages; ++page) {
      const std::byte* values[Vectors];
      REPRISE_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        values[v] = chunk[page] + pages_.values_at + (first + v) * sizeof(Floats);
      }
      Prefetch<0> none{next[page], 0};
      accumulate<Format>(sums, weights, page * kRounds, values, pages_.dim * 4, kRounds, none);
    }
    REPRISE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      REPRISE_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        Floats& out = queries[r].out[first + v];
        out = fma(Format::total(sums[r][v]), splat(weights[r].scale), out * weights[r].decay);
      }
    }
  }

  const Attention op_;
  const Pages<Format> pages_;
  const int head_;
};

template <class Format>
void attend(Pool& pool, const Attention& op, const Place* places, int rows) {
  const int heads = op.cache.heads, queries = rows * (op.query_heads / heads);
  // Large tasks read the cache less often, but every thread needs a few to stay busy.
  const int wanted = ceil_div(queries, ceil_div(4 * pool.threads(), heads));
  const int size = min(kMaxQueries, round_up(wanted, kTileRows)), tasks = ceil_div(queries, size);
  pool.run(heads * tasks, [&](int task) {
    const int first = task % tasks * size;
    HeadAttention<Format>(op, task / tasks).run(places, first, min(size, queries - first));
  });
}

}  // namespace reprise::REPRISE_ISA
