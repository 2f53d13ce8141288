// Compiled once for each instruction set, into the namespace that REPRISE_ISA names.
#include "adapters.h"
#include "attention.h"
#include "delta.h"
#include "quantized_linear.h"
#include "roofline.h"

namespace reprise::REPRISE_ISA {

template <class Format>
constexpr DenseKernels kDenseKernels = {
    {matrix_bytes<Format>, scratch_bytes<Format>, unpack<Format>, linear<Format>},
    pack<Format>,
    spin<Format>,
};

constexpr QuantizedKernels kQuantizedKernels = {
    {quantized_bytes, quantized_scratch_bytes, unpack_quantized, quantized_linear},
    pack_quantized,
};

template <class Format>
constexpr KvKernels kKvKernels = {
    .block_bytes = block_bytes<Format>,
    .store = store_tokens<Format>,
    .attend = attend<Format>,
};

const DenseKernels& dense_kernels(MatrixFormat format) {
  if (format == MatrixFormat::kFloat32) return kDenseKernels<Float32>;
  return format == MatrixFormat::kHalf ? kDenseKernels<Half> : kDenseKernels<Fixed8>;
}

const KvKernels& kv_kernels(KvFormat format) {
  if (format == KvFormat::kFloat32) return kKvKernels<Float32>;
  return format == KvFormat::kHalf ? kKvKernels<Half> : kKvKernels<Stored8>;
}

const Kernels& kernels() {
  static constexpr Kernels kAll = {
      dense_kernels, kQuantizedKernels, kv_kernels, combine, adapt, layer_norm,
      gelu,          exact_gelu,        recur,      read};
  return kAll;
}

}  // namespace reprise::REPRISE_ISA
