/* AVX-512 VNNI. */
#include "model.h"

#ifdef __x86_64__
BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
#define REGISTER_BYTES 64
#include "vnni.h"
#include "encoder.h"

const Kernel avx512_vnni_kernel = {"avx512_vnni", encode};
END_TARGET
#endif
