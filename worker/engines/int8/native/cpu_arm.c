/* Whether a 64-bit Arm CPU has the dot-product instructions. */
#include "model.h"

#ifdef __aarch64__
#if defined(__linux__)
#include <sys/auxv.h>

static bool has_dot_product(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(__APPLE__)
#include <sys/sysctl.h>

static bool has_dot_product(void) {
    int has = 0;
    size_t bytes = sizeof(has);
    return sysctlbyname("hw.optional.arm.FEAT_DotProd", &has, &bytes, NULL, 0) == 0 && has;
}
#else
static bool has_dot_product(void) { return false; }
#endif

int find_kernels(Kernel kernels[MAX_KERNELS]) {
    kernels[0] = (Kernel){"neon", encode_neon};
    return has_dot_product();
}
#endif
