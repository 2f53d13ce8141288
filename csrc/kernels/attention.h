// Paged attention.
//
// A query takes its keys in chunks that start at fixed positions, with a running softmax, and a key
// that it may not see adds an exact zero. So its result is the same in a prefill and in a decode,
// whatever other queries are in the step. Neighbouring queries whose sequences hold a chunk in the
// same blocks go through it together, so a shared prefix is read once for all of them.
#pragma once

#include "activations.h"
#include "latent.h"

namespace reprise::REPRISE_ISA {

constexpr int kChunk = 128;
constexpr int kChunkPages = kChunk / kPageTokens;
constexpr int kMaxQueries = round_up(96, kTileRows);  // In one task.

// One head of one token, and its running softmax.
template <class Format>
struct Query {
  typename Format::Value values[kMaxHeadDim + kMaxTurnedDim];
  Floats out[kMaxHeadDim / kLanes];
  Floats total;
  float scale, peak;
  float latent_share, turned_share;  // Of the scale, for the two parts of a latent query.
  int32_t correction;
  const int32_t* table;
  size_t number;    // Among the step's queries, over all its rows and heads.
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

// With too few queries to keep all threads busy, they share out the chunks too. The first pass
// scores them. The second then knows each one's running peak, and sums its values. The last adds
// those sums up in the order and the arithmetic of one whole pass, and so gives the same bits.
enum class Pass { kWhole, kScores, kValues, kTotals };

// What those passes hand on, for each query and chunk.
struct Pieces {
  struct Piece {
    Floats scores[kChunk / kLanes], total;
    float peak, scale, decay;
    Floats* sums() { return reinterpret_cast<Floats*>(this + 1); }
  };

  Piece& at(size_t query, int base) const {
    return *reinterpret_cast<Piece*>(memory + (query * chunks + base / kChunk - first) * stride);
  }

  std::byte* memory;
  size_t stride;
  int first, chunks;
};

// The attention of some queries that share a KV head.
template <class Format, bool Latent>
class HeadAttention {
 public:
  HeadAttention(const Attention& op, int head, Pass pass = Pass::kWhole, Pieces pieces = {})
      : op_(op), pages_(op.cache), head_(head), pass_(pass), pieces_(pieces) {}

  // The head's queries are numbered token by token. It takes the keys from `from` up to `to`.
  REPRISE_NOINLINE void run(const Position* positions, int first, int count, int from = 0,
                            int to = INT32_MAX) const {
    const int group = op_.query_heads / op_.cache.heads, dim = op_.cache.head_dim;
    const auto number = [&](int i) {
      return size_t(i / group) * op_.query_heads + head_ * group + i % group;
    };
    Query<Format> queries[kMaxQueries];
    int begin = INT32_MAX, end = 0;
    for (int i = 0; i < count; ++i) {
      prefetch(op_.queries + number(first + min(i + 4, count - 1)) * dim, dim * sizeof(float));
      prefetch(op_.out + number(first + i) * dim, dim * sizeof(float));
      start(queries[i], number(first + i), positions[(first + i) / group]);
      begin = min(begin, queries[i].first / kChunk * kChunk);
      end = max(end, queries[i].last + 1);
      if (pass_ == Pass::kValues) resume(queries[i], from);
      if (pass_ == Pass::kTotals) add_up(queries[i]);
    }
    if (pass_ != Pass::kTotals) walk(queries, count, max(begin, from), min(end, to));
    if (pass_ == Pass::kScores || pass_ == Pass::kValues) return;
    for (int i = 0; i < count; ++i) finish(queries[i], op_.out + queries[i].number * dim);
  }

 private:
  using Sums = typename Format::Sums;
  using Chunk = const std::byte* [kChunkPages];
  using Scores = Floats[kChunk / kLanes];
  static constexpr int kPageVectors = kPageTokens / kLanes;
  static constexpr int kLane = kLaneBytes<Format>, kVector = kLanes * kLane;  // Bytes in a page.
  static constexpr int kLatentVectors = kPageTokens / kPerLane<Format> * kMaxHeadDim / kLanes;
  using Values = std::conditional_t<Latent, Widened<Format>, Format>;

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

  void walk(Query<Format>* queries, int count, int begin, int end) const {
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
  }

  // Sets the running peak to what it would be after the chunks before `base`.
  void resume(Query<Format>& query, int base) const {
    for (int own = query.first / kChunk * kChunk; own < min(base, query.last + 1); own += kChunk) {
      query.peak = max(query.peak, pieces_.at(query.number, own).peak);
    }
  }

  void add_up(Query<Format>& query) const {
    for (int base = query.first / kChunk * kChunk; base <= query.last; base += kChunk) {
      Pieces::Piece& piece = pieces_.at(query.number, base);
      query.total = fma(query.total, splat(piece.decay), piece.total);
      for (int v = 0; v < pages_.dim / kLanes; ++v) {
        query.out[v] = fma(piece.sums()[v], splat(piece.scale), query.out[v] * piece.decay);
      }
    }
  }

  // Narrows `size` floats, with zeros after them up to `padded`. Returns their scale.
  static float narrow_query(const float* in, int size, int padded, typename Format::Value* to) {
    float x[kMaxHeadDim];
    Normed(in, size, {}).read(0, padded, x);
    if constexpr (Pages<Format>::kRotated) rotate_head(x, padded);
    const float scale = Format::scale(x, padded);
    narrow<Format>(x, padded, scale, to);
    return scale;
  }

  void start(Query<Format>& query, size_t number, Position position) const {
    const Scoring& scoring = op_.scoring;
    const int dim = op_.cache.head_dim, turned_dim = op_.cache.turned_dim;
    const float own = narrow_query(op_.queries + number * dim, dim, pages_.dim, query.values);
    float scale = max(1e-30f, own);  // Never zero, which would turn a masked score into NaN.
    if constexpr (Latent) {
      const float turned = narrow_query(op_.turned_queries + number * turned_dim, turned_dim,
                                        pages_.turned_dim, query.values + pages_.dim);
      scale = max(turned, scale);
      query.latent_share = own / scale;
      query.turned_share = turned / scale;
    } else if constexpr (Format::kWinograd) {
      query.correction = row_correction<Format>(query.values, pages_.dim);
    }
    query.scale = scale * kLog2E / std::sqrt(float(dim)) * scoring.scale;
    if (scoring.growth)
      query.scale *= float(1 + scoring.growth * log(1.0 + position.position / scoring.period));
    query.peak = scoring.sinks ? scoring.sinks[number % op_.query_heads] * kLog2E : -INFINITY;
    query.total = Floats{scoring.sinks ? 1.0f : 0.0f};
    std::memset(query.out, 0, pages_.dim * sizeof(float));
    query.table = position.table;
    query.number = number;
    query.first = max(0, position.position - op_.window + 1);
    query.last = scoring.two_way ? position.horizon : position.position;
  }

  void finish(const Query<Format>& query, float* out) const {
    const int dim = op_.cache.head_dim;
    const float factor = 1 / sum_of(query.total);
    const float* sums = reinterpret_cast<const float*>(query.out);
    float ordered[kMaxHeadDim];
    if constexpr (Latent) {
      for (int d = 0; d < pages_.dim; ++d) ordered[d] = sums[value_column<Format>(d)];
      if constexpr (Pages<Format>::kRotated) rotate_head(ordered, pages_.dim);  // Back again.
      sums = ordered;
    }
    for (int d = 0; d < dim; d += kLanes) store_first(out + d, load(sums + d) * factor, dim - d);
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
    if (!Latent && pass_ != Pass::kWhole) {
      attend<Latent ? kPageStreams : kChunkPages, 0>(visit, next);
    } else if (visit.count > kMemoryBoundRows) {
      attend<1, Latent ? 0 : kWinogradVectors<Format>>(visit, next);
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
    Chunk values;
    Floats transposed[Latent ? kChunkPages : 1][Latent ? kLatentVectors : 1];
    for (int page = 0; page < kChunkPages && visit.count; ++page) {
      values[page] = visit.chunk[page] + pages_.values_at;
      if constexpr (Latent) {
        if (visit.base + page * kPageTokens > last_of(visit.queries, visit.count)) break;
        transpose_latents<Format>(visit.chunk[page], pages_.dim, transposed[page]);
        values[page] = reinterpret_cast<const std::byte*>(transposed[page]);
      }
    }
    int fetched = 0;
    const auto prefetch_more = [&] {
      Prefetcher<Streams> ahead{.streams = {}, .stride = kVector * kTileVectors / 4};
      for (auto& stream : ahead.streams) stream = next[fetched++ % kChunkPages];
      if (fetched > kChunkPages) ahead.stride = 0;
      if constexpr (Streams == kChunkPages) {  // One pass reads only the keys, or only the values.
        ahead.stride /= 2;
        ahead.offset = pass_ == Pass::kValues ? pages_.values_at : 0;
      }
      return ahead;
    };
    for_each_tile(visit.count, [&](int row, auto rows) {
      const int keys = min(kChunk, last_of(visit.queries + row, rows) + 1 - visit.base);
      const int pages = ceil_div(keys, kPageTokens);
      Query<Format>* queries = visit.queries + row;
      Scores scores[rows];
      Weights<Format> weights[rows];
      if (pass_ == Pass::kValues) {
        take_scores(queries, rows, visit.base, scores);
      } else {
        const Ints* terms = corrections.keys;
        score<rows, Winograd>(queries, visit.chunk, pages, terms, scores, prefetch_more());
        if constexpr (Latent) add_turned_scores<rows>(queries, visit.chunk, pages, scores);
        if (op_.scoring.cap) cap(queries, rows, pages * kPageVectors, scores);
        mask(queries, rows, visit.base, pages * kPageVectors, scores);
      }
      if (pass_ == Pass::kScores) {
        return keep_scores(queries, rows, visit.base, pages * kPageVectors, scores);
      }
      softmax<rows>(queries, visit.chunk, pages * kPageVectors, scores, weights);
      for (int r = 0; pass_ == Pass::kValues && r < rows; ++r) {
        Pieces::Piece& piece = pieces_.at(queries[r].number, visit.base);
        piece.total = queries[r].total;
        piece.decay = weights[r].decay;
        piece.scale = weights[r].scale;
        weights[r].scale = 1;
      }
      if constexpr (Winograd > 0) {
        for (auto& own : weights)
          own.correction = row_correction<Format>(own.values, pages * kPageTokens);
      }
      const Ints* terms = corrections.values[pages - 1];
      auto ahead = prefetch_more();
      for (int v = 0, vectors = pages_.dim / kLanes; v < vectors; v += kTileVectors) {
        with_constant<kTileVectors>(vectors - v, [&](auto width) {
          ahead =
              add_values<rows, width, Winograd>(queries, weights, values, pages, terms, v, ahead);
        });
      }
      for (int r = 0; pass_ == Pass::kValues && r < rows; ++r) {
        Floats* sums = pieces_.at(queries[r].number, visit.base).sums();
        std::memcpy(sums, queries[r].out, pages_.dim * sizeof(float));
      }
    });
  }

  REPRISE_NOINLINE void keep_scores(const Query<Format>* queries, int rows, int base, int vectors,
                                    const Scores* scores) const {
    for (int r = 0; r < rows; ++r) {
      Pieces::Piece& piece = pieces_.at(queries[r].number, base);
      Floats peak = scores[r][0];
      for (int v = 0; v < vectors; ++v) peak = max(peak, piece.scores[v] = scores[r][v]);
      piece.peak = max_of(peak) * queries[r].scale;
    }
  }

  // The queries' sums start from zero, so that they end as those of this chunk alone.
  REPRISE_NOINLINE void take_scores(Query<Format>* queries, int rows, int base,
                                    Scores* scores) const {
    for (int r = 0; r < rows; ++r) {
      std::memcpy(scores[r], pieces_.at(queries[r].number, base).scores, sizeof(Scores));
      std::memset(queries[r].out, 0, pages_.dim * sizeof(float));
      queries[r].total = Floats{};
    }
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

  template <int Rows>
  REPRISE_NOINLINE void add_turned_scores(const Query<Format>* queries, const Chunk& chunk,
                                          int pages, Scores* scores) const {
    auto nothing = [] {};
    for (int first = 0; first < pages * kPageVectors; first += kTileVectors) {
      Sums sums[Rows][kTileVectors] = {};
      const std::byte* keys[kTileVectors];
      for_each_sum<1>(
          [&](int, int v) { keys[v] = keys_at(chunk, first + v) + pages_.turned_at(); });
      accumulate<Format, 0>(sums, queries, pages_.dim / kPerLane<Format>, keys, kPageTokens * kLane,
                            pages_.turned_dim / kPerLane<Format>, nothing);
      for_each_sum<Rows>([&](int r, int v) {
        const Floats scales = scales_at(chunk, pages_.turned_scales_at(), first + v);
        scores[r][first + v] = fma(Format::total(sums[r][v]), scales * queries[r].turned_share,
                                   scores[r][first + v] * queries[r].latent_share);
      });
    }
  }

  REPRISE_NOINLINE void cap(const Query<Format>* queries, int rows, int vectors,
                            Scores* scores) const {
    for (int r = 0; r < rows; ++r) {
      const float unscaled = min(1e37f, op_.scoring.cap * kLog2E / queries[r].scale);
      for (int v = 0; v < vectors; ++v) scores[r][v] = capped(scores[r][v], unscaled);
    }
  }

  static void mask(const Query<Format>* queries, int rows, int base, int vectors, Scores* scores) {
    for (int r = 0; r < rows; ++r) {
      const int first = queries[r].first, last = queries[r].last;
      if (first <= base && last >= base + kChunk - 1) continue;
      for (int v = 0; v < vectors; ++v) {
        const Ints positions = base + v * kLanes + lane_numbers();
        const Ints is_seen = (positions >= first) & (positions <= last);
        scores[r][v] = is_seen ? scores[r][v] : splat(-INFINITY);
      }
    }
  }

  // Turns scores into weights, and moves each query's running softmax on.
  template <int Rows>
  REPRISE_NOINLINE void softmax(Query<Format>* queries, const Chunk& chunk, int vectors,
                                Scores* scores, Weights<Format>* weights) const {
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
        values[v] = chunk[page] + (first + v) * kLanes * kLaneBytes<Values>;
      }
      accumulate<Values, Winograd>(sums, weights, page * kRounds, values,
                                   pages_.dim * kLaneBytes<Values>, rounds, ahead);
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
  const Pass pass_;
  const Pieces pieces_;
};

// Shares out the chunks of a few queries, in three passes. False if there are too few or too many.
template <class Format>
bool attend_in_pieces(ThreadPool& pool, const Attention& op, const Position* positions, int rows) {
  constexpr int kMinChunks = 2;  // In a task.
  constexpr size_t kMaxBytes = 64 << 20;
  int begin = INT32_MAX, end = 0;
  for (int row = 0; row < rows; ++row) {
    begin = min(begin, max(0, positions[row].position - op.window + 1));
    end = max(end, positions[row].horizon + 1);
  }
  const int first = begin / kChunk, chunks = ceil_div(end, kChunk) - first, heads = op.cache.heads;
  const size_t stride = sizeof(Pieces::Piece) + Pages<Format>(op.cache).dim * sizeof(float);
  const size_t bytes = stride * chunks * rows * op.query_heads;
  if (chunks < 2 * kMinChunks || bytes > kMaxBytes) return false;

  const Pieces pieces{pool.scratch(bytes), stride, first, chunks};
  const int each = max(kMinChunks, ceil_div(chunks, ceil_div(2 * pool.threads(), heads)));
  const int parts = ceil_div(chunks, each), queries = rows * (op.query_heads / heads);
  for (const Pass pass : {Pass::kScores, Pass::kValues}) {
    pool.run(heads * parts, [&](int task) {
      const int from = (first + task % parts * each) * kChunk;
      HeadAttention<Format, false>(op, task / parts, pass, pieces)
          .run(positions, 0, queries, from, from + each * kChunk);
    });
  }
  pool.run(heads * queries, [&](int task) {
    HeadAttention<Format, false>(op, task / queries, Pass::kTotals, pieces)
        .run(positions, task % queries, 1);
  });
  return true;
}

template <class Format>
void attend(ThreadPool& pool, const Attention& op, const Position* positions, int rows) {
  const int heads = op.cache.heads, queries = rows * (op.query_heads / heads);
  // Large tasks read the cache less often, but every thread needs a few to stay busy. With a latent
  // cache it gets just one, since each task also transposes what it reads.
  const bool is_latent = op.cache.turned_dim > 0;
  const int wanted = ceil_div(queries, ceil_div((is_latent ? 1 : 4) * pool.threads(), heads));
  const int size = min(kMaxQueries, round_up(wanted, is_latent ? 1 : kTileRows));
  const int tasks = ceil_div(queries, size);
  const bool has_few = !is_latent && queries <= kMaxQueries && 2 * heads * tasks <= pool.threads();
  if (has_few && attend_in_pieces<Format>(pool, op, positions, rows)) return;
  pool.run(heads * tasks, [&](int task) {
    const int first = task % tasks * size, count = min(size, queries - first);
    if (is_latent) return HeadAttention<Format, true>(op, 0).run(positions, first, count);
    HeadAttention<Format, false>(op, task / tasks).run(positions, first, count);
  });
}

}  // namespace reprise::REPRISE_ISA
