// What a set of kernels offers. There is one set for each instruction set and precision.
//
// Every kernel keeps one promise: a row's result depends on that row's inputs alone, bit for bit,
// whatever other rows are in the call and however many threads share it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "pool.h"

namespace reprise {

constexpr int kPageTokens = 16;  // A block of the KV cache is a whole number of pages.
constexpr int kMaxHeadDim = 256;

enum class Precision { kFloat32, kHalf, kInt8 };
enum class Encoding { kFloat32, kFloat16, kBFloat16 };

// One output of a linear layer as the checkpoint has it.
struct Neuron {
  const void* weights;
  Encoding encoding;
  float bias;
};

// Packed weights. A gated matrix has two neurons an output and yields silu(gate) * up.
struct Matrix {
  std::byte* panels;
  int inputs, outputs;
  bool gated;
};

// Keys and values, laid out [block][layer][head][page].
struct Cache {
  std::byte* pages;
  int blocks, block_size, layers, heads, head_dim;
};

// Where a row's token stands in its sequence, and the blocks that hold that sequence.
struct Place {
  const int32_t* table;
  int position;
};

// An RMS norm. With no gain, values pass unchanged.
struct Norm {
  const float* gain;
  float epsilon;
};

// out = residual + norm(in) @ matrix. The residual may be null.
struct Linear {
  Matrix matrix;
  Norm norm;
  const float* in;
  const float* residual;
  float* out;
  std::byte* scratch;
};

// Norms and rotates each row's queries and keys; its keys and values go into the cache.
struct Store {
  Cache cache;
  int layer, query_heads;
  Norm query_norm, key_norm;
  const float* qkv;
  const float* angles;  // A row is head_dim / 2 cosines, then as many sines.
  float* queries;
};

// Causal attention over the last `window` positions.
struct Attention {
  Cache cache;
  int layer, query_heads, window;
  const float* queries;
  float* out;
};

struct Kernels {
  size_t (*matrix_bytes)(const Matrix&);
  size_t (*scratch_bytes)(const Matrix&, int rows);
  size_t (*block_bytes)(const Cache&);
  // A gated matrix takes all its gates, then all its ups.
  void (*pack)(Pool&, const Matrix&, const Neuron*);
  // Copies one neuron's weights out of a plain matrix: an embedding lookup.
  void (*unpack)(const Matrix&, int neuron, float* out);
  void (*linear)(Pool&, const Linear&, int rows);
  void (*store)(Pool&, const Store&, const Place*, int rows);
  void (*attend)(Pool&, const Attention&, const Place*, int rows);
  // Multiplies in registers alone, to find the processor's limit. Returns the multiply-adds done.
  int64_t (*spin)(int rounds);
  // Reads memory and does nothing with it, to find the memory's limit.
  void (*read)(const std::byte*, size_t size);
};

}  // namespace reprise
