// How the KV cache is laid out, and the kernel that writes a token into it.
//
// A page holds 16 tokens of one head: keys as [dim / per lane][token] lanes, values as
// [token / per lane][dim] lanes, then a scale for each key and each value. Both products of
// attention are then ordinary tiles that read the page where it lies.
//
// A latent page has no values. Its keys are a latent and then a part that is rotated, and each of
// the two has a scale, since they can differ a hundredfold in size.
#pragma once

#include "hadamard.h"
#include "norm.h"
#include "tile.h"

namespace reprise::REPRISE_ISA {

constexpr int kScalesBytes = kPageTokens * sizeof(float);

template <class Format>
struct Pages {
  using Value = typename Storage<Format>::Value;
  // A few of a key's dimensions are far larger than the rest, which eight bits could not hold.
  static constexpr bool kRotated = sizeof(Value) == 1;

  explicit Pages(const Cache& cache)
      : cache(cache),
        is_latent(cache.turned_dim > 0),
        dim(round_up(cache.head_dim, is_latent ? 32 : 16)),
        turned_dim(round_up(cache.turned_dim, 16)),
        values_at(kPageTokens * dim * sizeof(Value)),
        key_scales_at(values_at + kPageTokens * (is_latent ? turned_dim : dim) * sizeof(Value)),
        value_scales_at(key_scales_at + !is_latent * kScalesBytes),
        bytes_each(key_scales_at + 2 * kScalesBytes),
        per_block(cache.block_size / kPageTokens),
        block_bytes(size_t(cache.layers) * cache.heads * per_block * bytes_each) {}

  // The page that holds `position` of the sequence with this block table.
  std::byte* find(const int32_t* table, int position, int layer, int head) const {
    const size_t page = (size_t(layer) * cache.heads + head) * per_block +
                        position % cache.block_size / kPageTokens;
    return cache.pages + table[position / cache.block_size] * block_bytes + page * bytes_each;
  }

  // In a latent page, the rotated parts and their scales lie where values and theirs would.
  int turned_at() const { return values_at; }
  int turned_scales_at() const { return key_scales_at + kScalesBytes; }

  const Cache cache;
  const bool is_latent;
  const int dim, turned_dim, values_at, key_scales_at, value_scales_at, bytes_each, per_block;
  const size_t block_bytes;
};

template <class Format>
size_t block_bytes(const Cache& cache) {
  return Pages<Format>(cache).block_bytes;
}

// Reads one head through its norm and turns it by the row's angles.
inline void read_rotated(const float* head, int dim, Norm norm, const float* angles, float* to) {
  float x[kMaxHeadDim];
  Normed(head, dim, norm).read(0, round_up(dim, kLanes), x);
  for (int half = dim / 2, i = 0; i < half; ++i) {
    const float cos = angles[i], sin = angles[half + i];
    to[i] = x[i] * cos - x[half + i] * sin;
    to[half + i] = x[half + i] * cos + x[i] * sin;
  }
}

// Writes a token's lanes among a page's keys. Returns their scale.
template <class Format>
float write_key(std::byte* keys, int slot, float* key, int dim) {
  using Stored = Storage<Format>;
  constexpr int kGroup = kPerLane<Format>, kLane = kLaneBytes<Format>;
  typename Stored::Value narrowed[kMaxHeadDim];
  if constexpr (Pages<Format>::kRotated) rotate_head(key, dim);
  const float scale = Stored::scale(key, dim);
  narrow<Stored>(key, dim, scale, narrowed);
  for (int i = 0; i < dim; i += kGroup) {
    std::memcpy(keys + (i / kGroup * kPageTokens + slot) * kLane, narrowed + i, kLane);
  }
  return scale;
}

// A block's next user multiplies what is left in it by zero, so values must stay finite. If this
// clears one, its key must become NaN, which spoils only the rows that really attend to it.
inline bool clear_unless_finite(float* value, int dim) {
  const bool clears = !(sum_of_squares(value, dim) < INFINITY);
  if (clears) std::memset(value, 0, dim * sizeof(float));
  return clears;
}

template <class Format>
void write_token(const Pages<Format>& pages, std::byte* page, int slot, float* key, float* value) {
  using Stored = Storage<Format>;
  constexpr int kGroup = kPerLane<Format>, kLane = kLaneBytes<Format>;
  typename Stored::Value narrowed[kMaxHeadDim];

  float key_scale = write_key<Format>(page, slot, key, pages.dim);
  if (clear_unless_finite(value, pages.dim)) key_scale = NAN;
  const float value_scale = Stored::scale(value, pages.dim);
  narrow<Stored>(value, pages.dim, value_scale, narrowed);
  std::byte* to = page + pages.values_at + slot / kGroup * pages.dim * kLane +
                  slot % kGroup * sizeof narrowed[0];
  for (int i = 0; i < pages.dim; ++i) store(to + kLane * i, narrowed[i]);

  store(page + pages.key_scales_at + 4 * slot, key_scale);
  store(page + pages.value_scales_at + 4 * slot, value_scale);
}

template <class Format>
void store_latent(const Pages<Format>& pages, const Store& op, size_t row, Position position) {
  const int dim = op.cache.head_dim, turned_dim = op.cache.turned_dim;
  const float* in = op.qkv + row * (dim + turned_dim);
  float latent[kMaxHeadDim], turned[kMaxHeadDim] = {};
  Normed(in, dim, op.key_norm).read(0, pages.dim, latent);
  read_rotated(in + dim, turned_dim, {}, op.angles + row * turned_dim, turned);

  std::byte* page = pages.find(position.table, position.position, op.layer, 0);
  const int slot = position.position % kPageTokens;
  const bool is_cleared = clear_unless_finite(latent, pages.dim);
  const float scale = write_key<Format>(page + pages.turned_at(), slot, turned, pages.turned_dim);
  store(page + pages.turned_scales_at() + 4 * slot, is_cleared ? NAN : scale);
  store(page + pages.key_scales_at + 4 * slot, write_key<Format>(page, slot, latent, pages.dim));
}

template <class Format>
void store_tokens(ThreadPool& pool, const Store& op, const Position* positions, int rows) {
  const Pages<Format> pages(op.cache);
  const int dim = op.cache.head_dim, heads = op.cache.heads;
  pool.for_each_row(rows, 8, [&](int row) {
    if (pages.is_latent) return store_latent(pages, op, row, positions[row]);
    float key[kMaxHeadDim], value[kMaxHeadDim];
    for (int i = dim; i < pages.dim; ++i) value[i] = 0;
    const float* in = op.qkv + size_t(row) * (op.query_heads + 2 * heads) * dim;
    const float* angles = op.angles + size_t(row) * dim;
    float* query = op.queries + size_t(row) * op.query_heads * dim;
    for (int head = 0; head < op.query_heads; ++head, in += dim, query += dim) {
      read_rotated(in, dim, op.query_norm, angles, query);
    }
    const auto [table, position, horizon] = positions[row];
    for (int head = 0; head < heads; ++head, in += dim) {
      read_rotated(in, dim, op.key_norm, angles, key);
      for (int i = dim; i < pages.dim; ++i) key[i] = 0;
      Normed(in + heads * dim, dim, op.value_norm).read(0, round_up(dim, kLanes), value);
      std::byte* page = pages.find(table, position, op.layer, head);
      write_token(pages, page, position % kPageTokens, key, value);
    }
  });
}

}  // namespace reprise::REPRISE_ISA
