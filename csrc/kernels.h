// What a set of kernels offers. There is one set for each instruction set.
//
// Every kernel keeps one promise: a row's result depends on that row's inputs alone, bit for bit,
// whatever other rows are in the call and however many threads share it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "thread_pool.h"

namespace reprise {

constexpr int kPageTokens = 16;  // A block of the KV cache is a whole number of pages.
// A product walks the inputs a segment at a time. A segment of a panel fits the first-level cache.
constexpr int kSegment = 256;
constexpr int kMaxHeadDim = 512, kMaxTurnedDim = 128;
// A recurrent head's matrix is padded to a whole number of strips of so many columns.
constexpr int kStripColumns = 32;
constexpr int kAdapterStrip = 16, kMaxAdapterRank = 512;

// How the kernels hold a matrix, and keys and values. "Half" is the fastest 16-bit format.
enum class MatrixFormat { kFloat32, kHalf, kInt8 };
enum class KvFormat { kFloat32, kHalf, kInt8 };
// How a checkpoint holds numbers, and what its quantized codes stand for.
// A byte of kExponent stands for 2^(byte - 128).
enum class Encoding { kFloat32, kFloat16, kBFloat16, kInt8, kExponent };
enum class Coding { kUnsigned, kSigned, kTable, kE4M3 };
enum class Activation { kSilu, kGelu, kSigmoid, kClampedSilu };

constexpr int width_of(Encoding encoding) {
  return encoding == Encoding::kFloat32 ? 4 : encoding < Encoding::kInt8 ? 2 : 1;
}

// The weights of one output of a linear layer, as the checkpoint has them.
struct WeightRow {
  const void* weights;
  Encoding encoding;
  float bias;
};

// weight = (code - zero) * the product of the scales - the product of any offsets. A signed code
// or a table's entry counts as 128 more than it is. backends/weights.py has the fuller account.
constexpr int kMaxFactors = 4;
struct Quantization {
  Coding coding;
  int bits;  // As packed: 4, 5, 6 or 8.
  int zero;
  int8_t table[16];
  struct {
    Encoding encoding;
    int span;              // The codes that share one number: a power of two from 16 to 256.
  } factors[kMaxFactors];  // The scales, and then the offsets.
  int scale_count, offset_count;
};

// Some bits of each code, as the checkpoint has them.
struct BitField {
  const uint8_t* data;
  ptrdiff_t row_stride, block_stride;
  int block_bytes, bits, run;
};
struct Codes {
  BitField fields[2];
  int field_count;
  const std::byte* factors[kMaxFactors];
};
struct QuantizedRow {
  const Codes* codes;
  size_t row;
  float bias;
};

struct MatrixKernels;
struct KvKernels;

// Packed weights. A gated matrix has two rows for each output, and yields activation(gate) * up.
struct Matrix {
  const MatrixKernels* kernels;
  std::byte* panels;
  int inputs, outputs;
  bool gated;
  Quantization quantization = {};
  const int32_t* order = nullptr;  // The input that each column multiplies, if not its own.
};

// Keys and values, laid out [block][layer][head][page]. A cache with a `turned_dim` is latent: it
// has one head, whose values are the first `head_dim` numbers of its keys. The rest of a key is
// rotated.
struct Cache {
  const KvKernels* kernels;
  std::byte* pages;
  int blocks, block_size, layers, heads, head_dim;
  int turned_dim = 0;
};

// Where a row's token stands in its sequence, and the blocks that hold that sequence.
struct Position {
  const int32_t* table;
  int position;
  int horizon = position;  // The last key that it sees in two-way attention.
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
  Activation activation = Activation::kSilu;
  int out_width = matrix.outputs;  // Of a row of `out` and `residual`, which others may share.
  int in_width = matrix.inputs;    // The same of `in`.
};

// out = (norm(in) * activation(gate) + residual) * scale, softly limited to the cap if there is
// one. A gate is as wide as the row, or one value. It may be null, like the residual.
struct Combine {
  const float* in;
  const float* gate = nullptr;
  const float* residual = nullptr;
  float* out;
  int width, gate_width;
  Norm norm;
  Activation activation = Activation::kSilu;
  float scale = 1, cap = 0;
};

// A slot starts with this. Then come an adapter's two matrices, down to its rank and up again, each
// as [strip of outputs][input][output]. An empty slot has the rank 0.
struct alignas(64) AdapterHeader {
  int32_t rank;
  float scale;
};

// The adapters of the weight that makes some of a product's outputs.
struct AdapterPart {
  const std::byte* slots;
  size_t slot_bytes;
  int max_rank, column, outputs;
};

// Neighbouring rows that have one adapter.
struct AdapterRun {
  int first_row, rows, slot;
};

// out = residual + norm(in) @ down @ up * scale, with the matrices in each row's slot.
struct Adaptation {
  const AdapterPart* parts;
  int part_count;
  bool is_float32;  // Or else float16.
  Norm norm;
  const float* in;
  const float* residual;
  float* out;
  int inputs, width;
};

// Norms and rotates each row's queries and keys; its keys and values go into the cache.
// With a cache of no heads, a row is just queries. With a latent cache, it is just a key.
struct Store {
  Cache cache;
  int layer, query_heads;
  Norm query_norm, key_norm;
  const float* qkv;
  const float* angles;  // A row is head_dim / 2 cosines, then as many sines.
  float* queries;
  Norm value_norm = {};
};

// How the product of a query and a key becomes a score, beyond dividing it by sqrt(head_dim).
struct Scoring {
  float scale = 1;
  float growth = 0;  // The scale is times 1 + growth * log(the number of the query's period).
  int period = 1;
  float cap = 0;                 // A soft limit, if it is not zero.
  const float* sinks = nullptr;  // For each query head, one more score, which has no value.
  bool two_way = false;          // Whether a query also sees the keys up to its horizon.
};

// Attention over the last `window` positions.
struct Attention {
  Cache cache;
  int layer, query_heads, window;
  const float* queries;
  float* out;
  Scoring scoring = {};
  const float* turned_queries = nullptr;  // For a latent cache.
};

struct DeltaShape {
  int key_heads, value_heads, key_dim, value_dim, taps;
};

// A row is the queries, keys and values, a gate for each value, and then each value head's beta
// (the strength of the update) and time step.
struct Recurrence {
  DeltaShape shape;
  const float* filter;  // [tap][channel]
  const float* rates;   // Of decay, by value head.
  const float* step_bias;
  Norm norm;
  const float* in;
  float* out;
  float* states;  // This layer's, in the first slot.
  size_t slot_floats;
  float* scratch;  // A row of queries, keys and values for each row.
};

// Which saved state a sequence's rows start from, and after which rows its state is saved.
struct StateSave {
  int stop_row, slot;
};
struct StatePlan {
  int first_row;
  int source;  // A slot, or -1 to start from an empty state.
  const StateSave* saves;
  int save_count;
};

// The kernels for matrices of one format.
struct MatrixKernels {
  size_t (*bytes)(const Matrix&);
  size_t (*scratch_bytes)(const Matrix&, int rows);
  // Copies one row of weights out of a matrix that is not gated: an embedding lookup.
  void (*unpack)(const Matrix&, int row, float* out);
  void (*linear)(ThreadPool&, const Linear&, int rows);
};

// A gated matrix is packed from all its gates, then all its ups.
struct DenseKernels : MatrixKernels {
  void (*pack)(ThreadPool&, const Matrix&, const WeightRow*);
  // Multiplies in registers alone, to find the processor's limit. Returns the multiply-adds done.
  int64_t (*spin)(int rounds);
};
struct QuantizedKernels : MatrixKernels {
  void (*pack)(ThreadPool&, const Matrix&, const QuantizedRow*);
};

// The kernels for a KV cache of one format.
struct KvKernels {
  size_t (*block_bytes)(const Cache&);
  void (*store)(ThreadPool&, const Store&, const Position*, int rows);
  void (*attend)(ThreadPool&, const Attention&, const Position*, int rows);
};

struct Kernels {
  const DenseKernels& (*dense)(MatrixFormat);
  const QuantizedKernels& quantized;
  const KvKernels& (*kv)(KvFormat);
  void (*combine)(ThreadPool&, const Combine&, int rows);
  void (*adapt)(ThreadPool&, const Adaptation&, const AdapterRun*, int runs);
  // Of one row: out = norm(in - its mean) + bias, and GELU by tanh and by the error function.
  void (*layer_norm)(const float* in, int width, Norm, const float* bias, float* out);
  void (*gelu)(const float* in, float* out, int count);
  void (*exact_gelu)(const float* in, float* out, int count);
  void (*recur)(ThreadPool&, const Recurrence&, const StatePlan*, int sequences);
  // Reads memory and does nothing with it, to find the memory's limit.
  void (*read)(const std::byte*, size_t size);
};

}  // namespace reprise
