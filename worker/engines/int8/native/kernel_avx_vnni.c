/* AVX-VNNI. */
#include "model.h"

#ifdef HAS_RECENT_KERNELS
BEGIN_TARGET("avx2,fma,avxvnni")
#define REGISTER_BYTES 32
#include "vnni.h"
#include "encoder.h"

const Kernel avx_vnni_kernel = {"avx_vnni", encode};
END_TARGET
#endif
