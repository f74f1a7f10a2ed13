/* What vector code needs beyond C's operators, for x86-64. neon.h has the same for Arm. */
#include <immintrin.h>

#define VECTOR_NAME "avx2"
#define VECTOR __attribute__((target("avx2,bmi,bmi2,f16c,sse4.2")))
#define CRC VECTOR
#define crc32c_u8 _mm_crc32_u8
#define crc32c_u64 _mm_crc32_u64

/* Every processor with AVX2 has F16C and SSE 4.2 as well. */
INLINE bool has_vectors(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") &&
           __builtin_cpu_supports("bmi2");
}

/* Each index picks one of the sixteen bytes that it stands among. */
VECTOR INLINE Bytes pick(Bytes bytes, Bytes indices) {
    return (Bytes)_mm256_shuffle_epi8((__m256i)bytes, (__m256i)indices);
}
VECTOR INLINE Bytes16 pick16(Bytes16 bytes, Bytes16 indices) {
    return (Bytes16)_mm_shuffle_epi8((__m128i)bytes, (__m128i)indices);
}

/* One of sixteen entries for each index, or 0 beyond them: `pick` gives 0 for a set top bit. */
VECTOR INLINE Bytes look_up(const uint8_t *entries, Bytes indices) {
    return pick((Bytes)_mm256_broadcastsi128_si256(_mm_loadu_si128((void *)entries)),
                (Bytes)_mm256_adds_epu8((__m256i)indices, _mm256_set1_epi8(128 - 16)));
}

VECTOR INLINE bool any_has_bits(Bytes bytes, uint8_t bits) {
    return !_mm256_testz_si256((__m256i)bytes, _mm256_set1_epi8(bits));
}

/* A bit for each byte of a comparison's result. */
VECTOR INLINE uint32_t mask_bits(Bytes mask) { return _mm256_movemask_epi8((__m256i)mask); }

/* It extends the sign. `count` holds the number of bits, and then 0. */
VECTOR INLINE Words shift_right(Words words, const int64_t count[2]) {
    __m128i shift = _mm_loadu_si128((void *)count);
    __asm__("" : "+x"(shift)); /* Or the compiler takes it through a general register. */
    return (Words)_mm256_sra_epi16((__m256i)words, shift);
}

/* Each lane holds two int16 numbers, which are multiplied by the two factors and added. */
VECTOR INLINE Integers weigh_pairs(Integers pairs, int16_t low, int16_t high) {
    __m256i factors = _mm256_set1_epi32((uint32_t)high << 16 | (uint16_t)low);
    return (Integers)_mm256_madd_epi16((__m256i)pairs, factors);
}

VECTOR INLINE Floats blend(Integers mask, Floats yes, Floats no) {
    return _mm256_blendv_ps(no, yes, (__m256)mask);
}

/* 32 bits at each index. A gather instruction is no faster, and on some processors much slower. */
VECTOR INLINE Integers fetch_lanes(const uint8_t *items, const size_t *indices, size_t item_size) {
#define LANE(at) _mm256_set1_epi32((int32_t)load_u32(items + indices[at] * item_size))
#define PAIR(at) _mm256_blend_epi32(LANE(at), LANE(at + 1), 0xAA)
    return (Integers)_mm256_blend_epi32(_mm256_blend_epi32(PAIR(0), PAIR(2), 0xCC),
                                        _mm256_blend_epi32(PAIR(4), PAIR(6), 0xCC), 0xF0);
#undef PAIR
#undef LANE
}

VECTOR INLINE void store_float16(uint16_t *out, Floats values) {
    _mm_storeu_si128((void *)out, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
