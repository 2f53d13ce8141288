#include "dispatch.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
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

#if defined(__x86_64__)
namespace {

constexpr uint32_t kAvxRegisters = 0x06, kAvx512Registers = 0xe0;  // Their bits in XCR0.

// What CPUID says. A leaf that the processor lacks is all zeros.
struct Leaf {
  explicit Leaf(unsigned number) { __get_cpuid_count(number, 0, &eax, &ebx, &ecx, &edx); }
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

// Those that the operating system keeps across a switch of threads.
uint32_t saved_registers() {
  uint32_t low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

bool has(uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; }

}  // namespace
#endif

std::vector<InstructionSet> supported_instruction_sets() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  // Not __builtin_cpu_supports, which needs a part of GCC's runtime and finds nothing with Zig's.
  const Leaf vendor(0), basic(1), extended(7);
  const uint32_t saved = has(basic.ecx, bit_OSXSAVE) ? saved_registers() : 0;
  const bool has_avx2 = has(saved, kAvxRegisters) && has(extended.ebx, bit_AVX2) &&
                        has(basic.ecx, bit_FMA | bit_F16C);
  const bool has_avx512 =
      has_avx2 && has(saved, kAvx512Registers) &&
      has(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  const bool has_vnni = has_avx512 && has(extended.ecx, bit_AVX512VNNI);
  const bool is_amd = vendor.ebx == signature_AMD_ebx;
  if (has_vnni && is_amd) sets.push_back({"avx512_zen", avx512_zen::kernels});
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
