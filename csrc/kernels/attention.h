// Paged attention.
//
// A query takes its keys in chunks that start at fixed positions, with a running softmax, and a key
// that it may not see adds an exact zero. So its result is the same in a prefill and in a decode,
// whatever other queries are in the step. Neighbouring queries whose sequences hold a chunk in the
// same blocks go through it together, so a shared prefix is read once for all of them.
#pragma once

#include "pages.h"

namespace reprise::REPRISE_ISA {

constexpr int kChunk = 128;
constexpr int kChunkPages = kChunk / kPageTokens;
constexpr int kMaxQueries = round_up(96, kTileRows);  // In one task.

// One head of one token, and its running softmax.
template <class Format>
struct Query {
  typename Format::Value values[kMaxHeadDim];
  Floats out[kMaxHeadDim / kLanes];
  Floats total;
  float scale, peak;
  int32_t correction;
  const int32_t* table;
  int first, last;  // The positions that it sees.
};

// A query's attention to each key of a chunk.
template <class Format>
struct Weights {
  typename Format::Value values[kChunk];
  float scale;
  int32_t correction;
  float decay;  // What the earlier chunks' sums shrink by.
};

// The attention of some queries that share a KV head.
template <class Format>
class HeadAttention {
 public:
  HeadAttention(const Attention& op, int head) : op_(op), pages_(op.cache), head_(head) {}

  // The head's queries are numbered token by token.
  void run(const Position* positions, int first, int count) const {
    const int group = op_.query_heads / op_.cache.heads, dim = op_.cache.head_dim;
    const auto offset = [&](int i) {
      return (size_t(i / group) * op_.query_heads + head_ * group + i % group) * dim;
    };
    Query<Format> queries[kMaxQueries];
    int begin = INT32_MAX, end = 0;
    for (int i = 0; i < count; ++i) {
      prefetch(op_.queries + offset(first + min(i + 4, count - 1)), dim * sizeof(float));
      prefetch(op_.out + offset(first + i), dim * sizeof(float));
      start(queries[i], op_.queries + offset(first + i), positions[(first + i) / group]);
      begin = min(begin, queries[i].first / kChunk * kChunk);
      end = max(end, queries[i].last + 1);
    }
    // Each visit waits until the next is known, so that it can fetch that one's pages meanwhile.
    Visit visit{};
    for (int base = begin; base < end; base += kChunk) {
      for (int i = 0, j; i < count; i = j) {
        j = i + 1;
        if (!sees(queries[i], base)) continue;
        while (j < count && sees(queries[j], base) && share(queries[j - 1], queries[j], base)) ++j;
        const Visit next = plan(queries + i, j - i, base);
        attend(visit, next.chunk);
        visit = next;
      }
    }
    attend(visit, visit.chunk);
    for (int i = 0; i < count; ++i) {
      const float factor = 1 / sum_of(queries[i].total);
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
  static constexpr int kLane = kLaneBytes<Format>, kVector = kLanes * kLane;  // Bytes in a page.

  // Some queries, and the chunk of keys from position `base` that they share.
  struct Visit {
    Query<Format>* queries;
    int count, base;
    Chunk chunk;
  };

  // A chunk's corrections: of each vector of keys, and of its values up to the end of each page.
  struct Corrections {
    Ints keys[kChunk / kLanes], values[kChunkPages][kMaxHeadDim / kLanes];
  };

  void start(Query<Format>& query, const float* in, Position position) const {
    float x[kMaxHeadDim];
    Normed(in, op_.cache.head_dim, {}).read(0, pages_.dim, x);
    if constexpr (Pages<Format>::kRotated) rotate_head(x, pages_.dim);
    const float scale = Format::scale(x, pages_.dim);
    narrow<Format>(x, pages_.dim, scale, query.values);
    if constexpr (Format::kWinograd)
      query.correction = row_correction<Format>(query.values, pages_.dim);
    // Never zero, which would turn a masked score into NaN.
    query.scale = max(1e-30f, scale) * kLog2E / std::sqrt(float(op_.cache.head_dim));
    query.peak = -INFINITY;
    query.total = Floats{};
    std::memset(query.out, 0, pages_.dim * sizeof(float));
    query.table = position.table;
    query.first = max(0, position.position - op_.window + 1);
    query.last = position.position;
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

  Visit plan(Query<Format>* queries, int count, int base) const {
    Visit visit{queries, count, base, {}};
    // Pages past the last position repeat the one that holds it. Their keys are masked.
    for (int page = 0, last = last_of(queries, count); page < kChunkPages; ++page) {
      const int position = min(base + page * kPageTokens, last);
      visit.chunk[page] = pages_.find(queries->table, position, op_.layer, head_);
      prefetch(visit.chunk[page] + pages_.key_scales_at, 2 * kPageTokens * sizeof(float));
    }
    return visit;
  }

  void attend(const Visit& visit, const Chunk& next) const {
    if (visit.count > kMemoryBoundRows) {
      attend<1, kWinogradVectors<Format>>(visit, next);
    } else {
      attend<kPageStreams, 0>(visit, next);
    }
  }

  void compute_corrections(const Chunk& chunk, Corrections& corrections) const {
    for (int v = 0; v < kChunk / kLanes; ++v) {
      if (v % kTileVectors >= kWinogradVectors<Format>) continue;
      corrections.keys[v] = column_corrections<Format>(Ints{}, keys_at(chunk, v), kPageTokens * 4,
                                                       pages_.dim / kPerLane<Format>);
    }
    for (int v = 0; v < pages_.dim / kLanes; ++v) {
      if (v % kTileVectors >= kWinogradVectors<Format>) continue;
      Ints sum{};
      for (int page = 0; page < kChunkPages; ++page) {
        corrections.values[page][v] = sum =
            column_corrections<Format>(sum, chunk[page] + pages_.values_at + v * sizeof(Floats),
                                       pages_.dim * 4, kPageTokens / kPerLane<Format>);
      }
    }
  }

  // Each of a tile's two products fetches `Streams` of the next chunk's pages.
  template <int Streams, int Winograd>
  void attend(const Visit& visit, const Chunk& next) const {
    Corrections corrections;
    if constexpr (Winograd > 0) compute_corrections(visit.chunk, corrections);
    int fetched = 0;
    const auto prefetch_more = [&] {
      Prefetcher<Streams> ahead{.streams = {}, .stride = kVector * kTileVectors / 4};
      for (auto& stream : ahead.streams) stream = next[fetched++ % kChunkPages];
      if (fetched > kChunkPages) ahead.stride = 0;
      return ahead;
    };
    for_each_tile(visit.count, [&](int row, auto rows) {
      const int keys = min(kChunk, last_of(visit.queries + row, rows) + 1 - visit.base);
      const int pages = ceil_div(keys, kPageTokens);
      Query<Format>* queries = visit.queries + row;
      Scores scores[rows];
      Weights<Format> weights[rows];
      score<rows, Winograd>(queries, visit.chunk, pages, corrections.keys, scores, prefetch_more());
      softmax<rows>(queries, visit.chunk, visit.base, pages * kPageVectors, scores, weights);
      if constexpr (Winograd > 0) {
        for (auto& own : weights)
          own.correction = row_correction<Format>(own.values, pages * kPageTokens);
      }
      const Ints* terms = corrections.values[pages - 1];
      auto ahead = prefetch_more();
      for (int v = 0, vectors = pages_.dim / kLanes; v < vectors; v += kTileVectors) {
        with_constant<kTileVectors>(vectors - v, [&](auto width) {
          ahead = add_values<rows, width, Winograd>(queries, weights, visit.chunk, pages, terms, v,
                                                    ahead);
        });
      }
    });
  }

  // Where the v-th vector of a chunk's keys starts, and its scales at `offset` in their page.
  static const std::byte* keys_at(const Chunk& chunk, unsigned v) {
    return chunk[v / kPageVectors] + v % kPageVectors * kVector;
  }
  static Floats scales_at(const Chunk& chunk, int offset, unsigned v) {
    return load(chunk[v / kPageVectors] + offset + v % kPageVectors * sizeof(Floats));
  }

  template <int Rows, int Winograd, class Ahead>
  REPRISE_NOINLINE void score(const Query<Format>* queries, const Chunk& chunk, int pages,
                              const Ints* corrections, Scores* scores, Ahead ahead) const {
    for (int first = 0; first < pages * kPageVectors; first += kTileVectors) {
      Sums sums[Rows][kTileVectors] = {};
      const std::byte* keys[kTileVectors];
      REPRISE_UNROLL
      for (int v = 0; v < kTileVectors; ++v) keys[v] = keys_at(chunk, first + v);
      if constexpr (Winograd > 0)
        start_from_corrections<Winograd>(sums, queries, corrections + first);
      accumulate<Format, Winograd>(sums, queries, 0, keys, kPageTokens * kLane,
                                   pages_.dim / kPerLane<Format>, ahead);
      REPRISE_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        const Floats scales = scales_at(chunk, pages_.key_scales_at, first + v);
        REPRISE_UNROLL
        for (int r = 0; r < Rows; ++r) scores[r][first + v] = Format::total(sums[r][v]) * scales;
      }
    }
  }

  // Turns scores into weights, and moves each query's running softmax on.
  template <int Rows>
  REPRISE_NOINLINE void softmax(Query<Format>* queries, const Chunk& chunk, int base, int vectors,
                                Scores* scores, Weights<Format>* weights) const {
    for (int r = 0; r < Rows; ++r) {
      const int first = queries[r].first, last = queries[r].last;
      if (first <= base && last >= base + kChunk - 1) continue;
      for (int v = 0; v < vectors; ++v) {
        const Ints positions = base + v * kLanes + lane_numbers();
        scores[r][v] = (positions >= first) & (positions <= last) ? scores[r][v] : splat(-INFINITY);
      }
    }
    Floats peaks[Rows], totals[Rows] = {}, lengths[Rows] = {};
    REPRISE_UNROLL
    for (int r = 0; r < Rows; ++r) peaks[r] = scores[r][0];
    for (int v = 1; v < vectors; ++v) {
      REPRISE_UNROLL
      for (int r = 0; r < Rows; ++r) peaks[r] = max(peaks[r], scores[r][v]);
    }
    REPRISE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      peaks[r] = splat(max(queries[r].peak, max_of(peaks[r]) * queries[r].scale));
    }
    for (int v = 0; v < vectors; ++v) {
      const Floats value_scales = scales_at(chunk, pages_.value_scales_at, v);
      REPRISE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        Floats weight = exp2(fma(scores[r][v], splat(queries[r].scale), -peaks[r]));
        totals[r] += weight;
        if constexpr (Format::kFixedPoint) lengths[r] += weight *= value_scales;
        scores[r][v] = weight;
      }
    }
    REPRISE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      Query<Format>& query = queries[r];
      const Floats decay = exp2(query.peak - peaks[r]);
      query.total = fma(query.total, decay, totals[r]);
      query.peak = peaks[r][0];
      weights[r].decay = decay[0];
      weights[r].scale = 1;
      // Fixed-point weights add up to the largest value, so no weighted sum overflows.
      if constexpr (Format::kFixedPoint)
        weights[r].scale = sum_of(lengths[r]) * (1 / Format::kPeak);
      narrow<Format>(reinterpret_cast<const float*>(scores[r]), vectors * kLanes, weights[r].scale,
                     weights[r].values);
    }
  }

  // Adds the chunk's weighted values to `Vectors` vectors of each query's output.
  template <int Rows, int Vectors, int Winograd, class Ahead>
  REPRISE_NOINLINE Ahead add_values(Query<Format>* queries, const Weights<Format>* weights,
                                    const Chunk& chunk, int pages, const Ints* corrections,
                                    int first, Ahead ahead) const {
    constexpr int kRounds = kPageTokens / kPerLane<Format>;
    Sums sums[Rows][Vectors] = {};
    if constexpr (Winograd > 0)
      start_from_corrections<Winograd>(sums, weights, corrections + first);
    // Were the count a constant, GCC would unroll all the rounds and run out of registers.
    int rounds = kRounds;
    asm("" : "+r"(rounds));
    for (int page = 0; page < pages; ++page) {
      const std::byte* values[Vectors];
      REPRISE_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        values[v] = chunk[page] + pages_.values_at + (first + v) * kVector;
      }
      accumulate<Format, Winograd>(sums, weights, page * kRounds, values, pages_.dim * kLane,
                                   rounds, ahead);
    }
    REPRISE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      REPRISE_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        Floats& out = queries[r].out[first + v];
        out = fma(Format::total(sums[r][v]), splat(weights[r].scale), out * weights[r].decay);
      }
    }
    return ahead;
  }

  const Attention op_;
  const Pages<Format> pages_;
  const int head_;
};

template <class Format>
void attend(ThreadPool& pool, const Attention& op, const Position* positions, int rows) {
  const int heads = op.cache.heads, queries = rows * (op.query_heads / heads);
  // Large tasks read the cache less often, but every thread needs a few to stay busy.
  const int wanted = ceil_div(queries, ceil_div(4 * pool.threads(), heads));
  const int size = min(kMaxQueries, round_up(wanted, kTileRows)), tasks = ceil_div(queries, size);
  pool.run(heads * tasks, [&](int task) {
    const int first = task % tasks * size;
    HeadAttention<Format>(op, task / tasks).run(positions, first, min(size, queries - first));
  });
}

}  // namespace reprise::REPRISE_ISA
