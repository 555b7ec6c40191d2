/* AVX-512 VNNI: 512-bit registers, and instructions that sum products straight into 32 bits. */
#include "model.h"

#ifdef __x86_64__
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
#include "ints_512.h"
#include "lanes_512.h"
#include "dot_tile.h"
#include "encoder.h"

void encode_avx512_vnni(const Encoder *encoder, const Job *job, const Scratch *scratch) {
    encode(encoder, job, scratch);
}
END_TARGET
#endif
