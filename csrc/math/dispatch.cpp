#include "math/dispatch.h"

#include "base/error.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#define DECLARE_KERNELS(isa)     \
  namespace isa {                \
  extern const Kernels kKernels; \
  }

namespace nextloc {

DECLARE_KERNELS(portable)
DECLARE_KERNELS(avx2)
DECLARE_KERNELS(avxvnni)
DECLARE_KERNELS(avx512vnni)
DECLARE_KERNELS(neon)
DECLARE_KERNELS(neondot)

std::vector<const Kernels*> get_supported_kernels() {
  std::vector<const Kernels*> supported;
#if defined(__x86_64__)
  // These builtins also check that the operating system saves the wide registers.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vnni"))
      supported.push_back(&avx512vnni::kKernels);
    unsigned eax, ebx, ecx, edx;
    if (__get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & bit_AVXVNNI)
      supported.push_back(&avxvnni::kKernels);
    supported.push_back(&avx2::kKernels);
  }
#elif defined(__aarch64__)
  int has_dot_product = 0;
#if defined(__APPLE__)
  size_t size = sizeof has_dot_product;
  sysctlbyname("hw.optional.arm.FEAT_DotProd", &has_dot_product, &size, nullptr, 0);
#elif defined(__linux__)
  has_dot_product = (getauxval(AT_HWCAP) & 1 << 20) != 0;  // HWCAP_ASIMDDP
#endif
  if (has_dot_product) supported.push_back(&neondot::kKernels);
  supported.push_back(&neon::kKernels);
#endif
  supported.push_back(&portable::kKernels);
  return supported;
}

const Kernels& select_kernels(std::string_view isa) {
  std::string supported_names;
  for (const Kernels* kernels : get_supported_kernels()) {
    if (isa.empty() || isa == kernels->name) return *kernels;
    supported_names += format_message(supported_names.empty() ? "" : ", ", kernels->name);
  }
  throw_invalid_argument("isa is '", isa, "'; this CPU supports ", supported_names);
}

}  // namespace nextloc
