/* Casts between any two types. */
#include <math.h>

#include "values.h"

enum { BLOCK = 256 };

static float from_half(uint16_t half) {
    uint32_t bits = (uint32_t)(half & 0x7FFF) << 13;
    /* The product corrects the exponent's bias, for subnormal numbers too. */
    float size = load_f32(&bits) * 0x1p112f;
    if ((half & 0x7C00) == 0x7C00) {
        bits |= 0x7F800000;
        size = load_f32(&bits);
    }
    return half & 0x8000 ? -size : size;
}

static uint16_t to_half(double value) {
    uint16_t sign = load_u64(&value) >> 48 & 0x8000;
    double size = fabs(value);
    if (isnan(value))
        return sign | 0x7E00 | (load_u64(&value) >> 42 & 0x3FF);
    if (size >= 65520)
        return sign | 0x7C00;
    /* Adding a number whose last bit is worth a half's last bit rounds to nearest even. */
    uint64_t exponent = max64(load_u64(&size) >> 52, 1023 - 14), bits = (exponent + 42) << 52;
    double rounded = size + load_f64(&bits);
    return sign | (((exponent - (1023 - 14)) << 10) + (load_u64(&rounded) - bits));
}

INLINE double nearest_within(double value, double low, double high) {
    value = value == value ? value : 0;
    return rint(value < low ? low : value > high ? high : value);
}

#define EACH(To, From, expression)                                                                 \
    for (size_t at = 0; at < count; at++) {                                                        \
        From value;                                                                                \
        memcpy(&value, (const uint8_t *)in + at * sizeof value, sizeof value);                     \
        ((To *)out)[at] = (To)(expression);                                                        \
    }                                                                                              \
    return

/* Each integer type, and the least and the greatest double that it holds. */
#define INTEGER_TYPES(CASE, Other)                                                                 \
    CASE(Other, U8, uint8_t, 0, UINT8_MAX);                                                        \
    CASE(Other, I8, int8_t, INT8_MIN, INT8_MAX);                                                   \
    CASE(Other, U16, uint16_t, 0, UINT16_MAX);                                                     \
    CASE(Other, I16, int16_t, INT16_MIN, INT16_MAX);                                               \
    CASE(Other, U32, uint32_t, 0, UINT32_MAX);                                                     \
    CASE(Other, I32, int32_t, INT32_MIN, INT32_MAX);                                               \
    CASE(Other, U64, uint64_t, 0, 0x1p64 - 2048);                                                  \
    CASE(Other, I64, int64_t, -0x1p63, 0x1p63 - 1024);

#define CAST_CASE(To, type, From, low, high)                                                       \
    case type:                                                                                     \
        EACH(To, From, value)
#define FROM_INTEGERS(To)                                                                          \
    switch ((int)from) { INTEGER_TYPES(CAST_CASE, To) }

#define FROM_ANY(To)                                                                               \
    switch (from) {                                                                                \
    case F16:                                                                                      \
        EACH(To, uint16_t, from_half(value));                                                      \
    case F32:                                                                                      \
        EACH(To, float, value);                                                                    \
    case F64:                                                                                      \
        EACH(To, double, value);                                                                   \
    default:                                                                                       \
        FROM_INTEGERS(To)                                                                          \
    }

/* To float32 or float64, or from one integer type to another. */
static VECTORISED(void, cast_directly,
                  (void *restrict out, Type to, const void *restrict in, Type from, size_t count),
                  (out, to, in, from, count)) {
    if (to == F32)
        FROM_ANY(float)
    else if (to == F64)
        FROM_ANY(double)
    else if (type_size(to) == 1)
        FROM_INTEGERS(uint8_t)
    else if (type_size(to) == 2)
        FROM_INTEGERS(uint16_t)
    else if (type_size(to) == 4)
        FROM_INTEGERS(uint32_t)
    else
        FROM_INTEGERS(uint64_t)
}

#define ROUND_CASE(From, type, To, low, high)                                                      \
    case type:                                                                                     \
        EACH(To, From, nearest_within(value, low, high))

static VECTORISED(void, round_float64,
                  (void *restrict out, Type to, const void *restrict in, size_t count),
                  (out, to, in, count)) {
    switch (to) {
        INTEGER_TYPES(ROUND_CASE, double)
    default:
        EACH(uint16_t, double, to_half(value));
    }
}

static void halve_portable(uint16_t *out, const float *in, size_t count) {
    for (size_t at = 0; at < count; at++)
        out[at] = to_half(in[at]);
}

#ifdef VECTOR_NAME
VECTOR static void halve_vector(uint16_t *out, const float *in, size_t count) {
    size_t at = 0;
    for (; at + LANES <= count; at += LANES)
        store_float16(out + at, *(const Floats *)(in + at));
    halve_portable(out + at, in + at, count - at);
}
#endif

static void cast_through_float(void *out, Type to, const void *in, Type from, size_t count) {
    if (to == F16 && fits_float32(from)) {
        float values[BLOCK];
        cast_directly(values, F32, in, from, count);
        CHOOSE(halve, out, values, count);
    } else {
        double values[BLOCK];
        cast_directly(values, F64, in, from, count);
        round_float64(out, to, values, count);
    }
}

void cast(void *restrict out, Type to, const void *restrict in, Type from, size_t count) {
    if (from == to)
        memcpy(out, in, count * type_size(to));
    else if (to == F32 || to == F64 || (is_integer(from) && is_integer(to)))
        cast_directly(out, to, in, from, count);
    else
        for (size_t done = 0; done < count; done += BLOCK)
            cast_through_float((uint8_t *)out + done * type_size(to), to,
                               (const uint8_t *)in + done * type_size(from), from,
                               min64(BLOCK, count - done));
}
