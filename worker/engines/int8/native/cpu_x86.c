/* Which kernels an x86-64 CPU has, and the system has turned on. */
#include "model.h"

#ifdef __x86_64__
#include <cpuid.h>

#ifdef HAS_RECENT_KERNELS
#include <sys/syscall.h>
#include <unistd.h>
#endif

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

static unsigned saved_state(void) {
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

#ifdef HAS_RECENT_KERNELS
/* Linux ends a process that uses AMX without having asked. */
static bool may_use_amx(void) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}
#endif

int find_kernels(Kernel kernels[MAX_KERNELS]) {
    Leaf basic = read_leaf(1, 0), extended = read_leaf(7, 0);
    if (!has(basic.ecx, bit_OSXSAVE | bit_AVX | bit_FMA) || !has(extended.ebx, bit_AVX2)) return 0;
    unsigned saved = saved_state();
    if (!has(saved, SAVES_AVX)) return 0;
    bool avx512_vnni = has(saved, SAVES_AVX512) && has(extended.ecx, bit_AVX512VNNI) &&
                       has(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);

    int count = 0;
    kernels[count++] = (Kernel){"avx2", encode_avx2};
#ifdef HAS_RECENT_KERNELS
    if (extended.eax >= 1 && has(read_leaf(7, 1).eax, bit_AVXVNNI)) {
        kernels[count++] = (Kernel){"avx_vnni", encode_avx_vnni};
    }
#endif
    if (avx512_vnni) kernels[count++] = (Kernel){"avx512_vnni", encode_avx512_vnni};
#ifdef HAS_RECENT_KERNELS
    /* By number, since compilers disagree on the names: AMX-TILE and AMX-INT8. */
    if (avx512_vnni && has(saved, SAVES_AMX) && has(extended.edx, BIT(24) | BIT(25)) &&
        may_use_amx()) {
        kernels[count++] = (Kernel){"amx", encode_amx};
    }
#endif
    return count;
}
#endif
