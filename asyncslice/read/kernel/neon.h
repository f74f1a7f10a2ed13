/* What vector code needs beyond C's operators, for 64-bit Arm. avx2.h says what each does. */
#include <arm_neon.h>
#ifdef __linux__
#include <sys/auxv.h>
#endif

#define VECTOR_NAME "neon"
#define VECTOR

/* Older compilers' arm_acle.h hides these unless the whole build may assume them. */
#ifdef __clang__
#define CRC __attribute__((target("crc")))
#define crc32c_u8 __builtin_arm_crc32cb
#define crc32c_u64 __builtin_arm_crc32cd
#else
#define CRC __attribute__((target("+crc")))
#define crc32c_u8 __builtin_aarch64_crc32cb
#define crc32c_u64 __builtin_aarch64_crc32cx
#endif

/* Every processor has NEON, but CRC is optional in Armv8.0. All of Apple's have it. */
INLINE bool has_vectors(void) {
#if defined(__ARM_FEATURE_CRC32) || defined(__APPLE__)
    return true;
#elif defined(__linux__)
    return getauxval(AT_HWCAP) & HWCAP_CRC32;
#else
    return false;
#endif
}

INLINE Bytes pick(Bytes bytes, Bytes indices) {
    return (Bytes)vqtbl1q_u8((uint8x16_t)bytes, (uint8x16_t)indices);
}
#define pick16 pick

INLINE Bytes look_up(const uint8_t *entries, Bytes indices) {
    return pick(*(const Bytes *)entries, indices);
}

INLINE bool any_has_bits(Bytes bytes, uint8_t bits) {
    return vmaxvq_u8((uint8x16_t)(bytes & bits));
}

INLINE uint32_t mask_bits(Bytes mask) {
    mask &= (Bytes){1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
    return vaddv_u8(vget_low_u8((uint8x16_t)mask)) | vaddv_u8(vget_high_u8((uint8x16_t)mask)) << 8;
}

INLINE Words shift_right(Words words, const int64_t count[2]) {
    return (Words)vshlq_s16((int16x8_t)words, vdupq_n_s16(-count[0]));
}

INLINE Integers weigh_pairs(Integers pairs, int16_t low, int16_t high) {
    return ((Integers)((Unsigneds)pairs << 16) >> 16) * low + (pairs >> 16) * high;
}

INLINE Floats blend(Integers mask, Floats yes, Floats no) {
    return (Floats)vbslq_f32((uint32x4_t)mask, (float32x4_t)yes, (float32x4_t)no);
}

INLINE Integers fetch_lanes(const uint8_t *items, const size_t *indices, size_t item_size) {
    return (Integers)(Unsigneds){
        load_u32(items + indices[0] * item_size), load_u32(items + indices[1] * item_size),
        load_u32(items + indices[2] * item_size), load_u32(items + indices[3] * item_size)};
}

INLINE void store_float16(uint16_t *out, Floats values) {
    vst1_u16(out, vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)values)));
}
