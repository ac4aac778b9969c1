// Limits the peer runtimes to AVX2, for x86-64 Linux. ONNX Runtime and LiteRT have no option for
// that, so the worker enables CPUID faulting in its own process and hides the newer features.
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

static long set_cpuid_enabled(int enabled) {
  return syscall(SYS_arch_prctl, ARCH_SET_CPUID, enabled);
}

static void emulate_cpuid(int signal_number, siginfo_t* info, void* context) {
  greg_t* registers = ((ucontext_t*)context)->uc_mcontext.gregs;
  const unsigned char* opcode = (const unsigned char*)registers[REG_RIP];
  if (info->si_code != SI_KERNEL || opcode[0] != 0x0f || opcode[1] != 0xa2) {
    signal(signal_number, SIG_DFL);  // a real segmentation fault
    raise(signal_number);
    return;
  }
  unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], eax, ebx, ecx, edx;
  set_cpuid_enabled(1);
  __cpuid_count(leaf, subleaf, eax, ebx, ecx, edx);
  set_cpuid_enabled(0);
  if (leaf == 7 && subleaf == 0) {
    ebx &= ~0xdc230000u;  // AVX-512 F, DQ, IFMA, PF, ER, CD, BW, VL
    ecx &= ~0x00005942u;  // AVX-512 VBMI, VBMI2, VNNI, BITALG, VPOPCNTDQ; GFNI
    edx &= ~0x03c0010cu;  // AVX-512 4VNNIW, 4FMAPS, VP2INTERSECT, FP16; AMX
  } else if (leaf == 7) {
    eax = ebx = ecx = edx = 0;  // AVX-VNNI, BF16, AVX10 and later extensions
  }
  registers[REG_RAX] = eax;
  registers[REG_RBX] = ebx;
  registers[REG_RCX] = ecx;
  registers[REG_RDX] = edx;
  registers[REG_RIP] += 2;
}

// Returns 0 on success, or -1 if the CPU or the kernel lacks CPUID faulting.
int limit_cpuid_to_avx2(void) {
  struct sigaction action = {.sa_sigaction = emulate_cpuid, .sa_flags = SA_SIGINFO};
  return sigaction(SIGSEGV, &action, 0) || set_cpuid_enabled(0) ? -1 : 0;
}
