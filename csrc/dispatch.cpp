#include "dispatch.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace reprise {

// clang-format off
namespace avx512_zen { const Kernels& kernels(); }
namespace avx512_vnni { const Kernels& kernels(); }
namespace avx512 { const Kernels& kernels(); }
namespace avx2 { const Kernels& kernels(); }
namespace neon { const Kernels& kernels(); }
namespace portable { const Kernels& kernels(); }
// clang-format on

std::vector<InstructionSet> supported_instruction_sets() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  if (has_vnni && __builtin_cpu_is("amd")) sets.push_back({"avx512_zen", avx512_zen::kernels});
  if (has_vnni) sets.push_back({"avx512_vnni", avx512_vnni::kernels});
  if (has_avx512) sets.push_back({"avx512", avx512::kernels});
  if (has_avx2) sets.push_back({"avx2", avx2::kernels});
#elif defined(__aarch64__) && defined(__APPLE__)
  sets.push_back({"neon", neon::kernels});
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.push_back({"neon", neon::kernels});
#endif
  sets.push_back({"portable", portable::kernels});
  return sets;
}

}  // namespace reprise
