// Compiled once for each instruction set, into the namespace that REPRISE_ISA names.
#include "attention.h"
#include "delta.h"
#include "linear.h"
#include "roofline.h"

namespace reprise::REPRISE_ISA {

template <class Weight, class Kv>
constexpr Kernels kTable = {
    .matrix_bytes = matrix_bytes<Weight>,
    .scratch_bytes = scratch_bytes<Weight>,
    .block_bytes = block_bytes<Kv>,
    .pack = pack<Weight>,
    .unpack = unpack<Weight>,
    .linear = linear<Weight>,
    .store = store_tokens<Kv>,
    .attend = attend<Kv>,
    .combine = combine,
    .recur = recur,
    .spin = spin<Weight>,
    .read = read,
};

const Kernels& kernels(Precision precision) {
  if (precision == Precision::kFloat32) return kTable<Float32, Float32>;
  return precision == Precision::kHalf ? kTable<Half, Half> : kTable<Fixed8, Half>;
}

}  // namespace reprise::REPRISE_ISA
