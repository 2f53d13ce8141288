// Compiled once for each instruction set, into the namespace that REPRISE_ISA names.
#include "attention.h"
#include "delta.h"
#include "linear.h"
#include "roofline.h"

namespace reprise::REPRISE_ISA {

template <class Format>
constexpr MatrixKernels kMatrixKernels = {
    .bytes = matrix_bytes<Format>,
    .scratch_bytes = scratch_bytes<Format>,
    .pack = pack<Format>,
    .unpack = unpack<Format>,
    .linear = linear<Format>,
    .spin = spin<Format>,
};

template <class Format>
constexpr KvKernels kKvKernels = {
    .block_bytes = block_bytes<Format>,
    .store = store_tokens<Format>,
    .attend = attend<Format>,
};

const MatrixKernels& matrix_kernels(MatrixFormat format) {
  if (format == MatrixFormat::kFloat32) return kMatrixKernels<Float32>;
  return format == MatrixFormat::kHalf ? kMatrixKernels<Half> : kMatrixKernels<Fixed8>;
}

const KvKernels& kv_kernels(KvFormat format) {
  return format == KvFormat::kFloat32 ? kKvKernels<Float32> : kKvKernels<Half>;
}

const Kernels& kernels() {
  static constexpr Kernels kAll = {matrix_kernels, kv_kernels, combine, recur, read};
  return kAll;
}

}  // namespace reprise::REPRISE_ISA
