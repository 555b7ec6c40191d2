/* Which kernels the CPU has, and the system has turned on. */
#include "model.h"

#define AT_LOAD __attribute__((constructor)) static

extern const Kernel avx2_kernel, avx_vnni_kernel, avx512_vnni_kernel, amx_kernel, neon_kernel;
const Kernel *kernels[MAX_KERNELS + 1];

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#define BIT(n) (1u << (n))

/* Register state that the system saves, in XCR0. */
#define SAVES_AVX (BIT(1) | BIT(2))
#define SAVES_AVX512 (BIT(5) | BIT(6) | BIT(7))
#define SAVES_AMX (BIT(17) | BIT(18))

typedef struct {
    unsigned eax, ebx, ecx, edx;
} Leaf;

/* All zeros if the CPU has no such leaf. */
static Leaf read_leaf(unsigned number, unsigned part) {
    Leaf leaf = {0};
    __get_cpuid_count(number, part, &leaf.eax, &leaf.ebx, &leaf.ecx, &leaf.edx);
    return leaf;
}

static bool has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

AT_LOAD void find_kernels(void) {
    Leaf basic = read_leaf(1, 0), extended = read_leaf(7, 0);
    if (!has(basic.ecx, bit_OSXSAVE | bit_AVX | bit_FMA) || !has(extended.ebx, bit_AVX2)) return;
    unsigned saved;
    __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
    if (!has(saved, SAVES_AVX)) return;
    const Kernel **next = kernels;
    *next++ = &avx2_kernel;
#ifdef HAS_RECENT_KERNELS
    if (extended.eax >= 1 && has(read_leaf(7, 1).eax, bit_AVXVNNI)) *next++ = &avx_vnni_kernel;
#endif
    if (!has(saved, SAVES_AVX512) || !has(extended.ecx, bit_AVX512VNNI)) return;
    if (!has(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL)) return;
    *next++ = &avx512_vnni_kernel;
#ifdef HAS_RECENT_KERNELS
    /* By number, since compilers disagree on the names: AMX-TILE and AMX-INT8. */
    if (!has(saved, SAVES_AMX) || !has(extended.edx, BIT(24) | BIT(25))) return;
    /* Linux ends a process that uses AMX without having asked. */
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    if (syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0) *next = &amx_kernel;
#endif
}
#elif defined(__linux__)
#include <sys/auxv.h>

AT_LOAD void find_kernels(void) {
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) kernels[0] = &neon_kernel;
}
#elif defined(__APPLE__)
#include <sys/sysctl.h>

AT_LOAD void find_kernels(void) {
    int has = 0;
    size_t bytes = sizeof(has);
    if (sysctlbyname("hw.optional.arm.FEAT_DotProd", &has, &bytes, NULL, 0) == 0 && has)
        kernels[0] = &neon_kernel;
}
#endif
