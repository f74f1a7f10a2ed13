/* The LZ4 block format: sequences of a token, literals, and a match that repeats earlier output.
 * Copies are made in whole vectors, and may run into the slack after either buffer. */
#include "codecs.h"

enum { LONG_LENGTH = 15, SHORTEST_MATCH = 4, VECTOR = 16 };

/* Fills a vector by repeating the `period` bytes before `out`, for a period under VECTOR. */
typedef void (*Repeat)(uint8_t *out, size_t period, size_t length);

INLINE void copy_forward(uint8_t *out, const uint8_t *in, size_t length) {
    size_t done = 0;
    do {
        memcpy(out + done, in + done, VECTOR);
        memcpy(out + done + VECTOR, in + done + VECTOR, VECTOR);
        done += 2 * VECTOR;
    } while (done < length);
}

/* A length of 15 goes on in further bytes, up to the first that is not 255. */
INLINE bool extend_length(const uint8_t **in, const uint8_t *end, size_t *length) {
    uint8_t byte;
    do {
        if (UNLIKELY(*in >= end))
            return false;
        byte = *(*in)++;
        *length += byte;
    } while (byte == 255);
    return true;
}

INLINE bool decode(const uint8_t *in, size_t in_size, uint8_t *start, size_t out_size,
                   size_t needed, Repeat repeat) {
    const uint8_t *in_end = in + in_size;
    uint8_t *out = start, *out_end = start + out_size;
    uint8_t *enough = needed < out_size ? start + needed : out_end + 1;
    while (out < enough) {
        if (UNLIKELY(in >= in_end))
            return false;
        size_t token = *in++, length = token >> 4;
        if (length < LONG_LENGTH) {
            memcpy(out, in, VECTOR);
        } else {
            if (!extend_length(&in, in_end, &length) || length > (size_t)(in_end - in) ||
                length > (size_t)(out_end - out))
                return false;
            copy_forward(out, in, length);
        }
        in += length;
        out += length;
        if (UNLIKELY(in + 2 > in_end)) /* The last sequence has no match. */
            return in == in_end && out == out_end;

        size_t distance = load_u16(in);
        in += 2;
        length = token & 15;
        if (length == LONG_LENGTH && !extend_length(&in, in_end, &length))
            return false;
        length += SHORTEST_MATCH;
        if (UNLIKELY(distance - 1 >= (size_t)(out - start) || (ptrdiff_t)length > out_end - out))
            return false;
        if (distance >= VECTOR)
            copy_forward(out, out - distance, length);
        else
            repeat(out, distance, length);
        out += length;
    }
    return true;
}

/* The most whole periods that fit in a vector, in bytes. */
static const uint8_t STRIDES[VECTOR] = {0,  16, 16, 15, 16, 15, 12, 14,
                                        16, 9,  10, 11, 12, 13, 14, 15};

#define PLACES(period)                                                                             \
    {0 % period,  1 % period,  2 % period,  3 % period, 4 % period,  5 % period,                   \
     6 % period,  7 % period,  8 % period,  9 % period, 10 % period, 11 % period,                  \
     12 % period, 13 % period, 14 % period, 15 % period}
static const uint8_t PATTERNS[VECTOR][VECTOR] = {
    {0},       PLACES(1), PLACES(2),  PLACES(3),  PLACES(4),  PLACES(5),  PLACES(6),  PLACES(7),
    PLACES(8), PLACES(9), PLACES(10), PLACES(11), PLACES(12), PLACES(13), PLACES(14), PLACES(15)};

INLINE void store_pattern(uint8_t *out, const void *pattern, size_t period, size_t length) {
    size_t done = 0, stride = STRIDES[period];
    do {
        memcpy(out + done, pattern, VECTOR);
        memcpy(out + done + stride, pattern, VECTOR);
        done += 2 * stride;
    } while (done < length);
}

INLINE void repeat_portable(uint8_t *out, size_t period, size_t length) {
    uint8_t pattern[VECTOR];
    for (size_t place = 0; place < VECTOR; place++)
        pattern[place] = (out - period)[PATTERNS[period][place]];
    store_pattern(out, pattern, period, length);
}

static bool decode_portable(const uint8_t *in, size_t in_size, uint8_t *out, size_t out_size,
                            size_t needed) {
    return decode(in, in_size, out, out_size, needed, repeat_portable);
}

#ifdef AVX2
AVX2 static inline void repeat_avx2(uint8_t *out, size_t period, size_t length) {
    __m128i pattern = _mm_shuffle_epi8(_mm_loadu_si128((void *)(out - period)),
                                       _mm_loadu_si128((void *)PATTERNS[period]));
    store_pattern(out, &pattern, period, length);
}

AVX2 static bool decode_avx2(const uint8_t *in, size_t in_size, uint8_t *out, size_t out_size,
                             size_t needed) {
    return decode(in, in_size, out, out_size, needed, repeat_avx2);
}
#endif

bool lz4_decode(const uint8_t *in, size_t in_size, uint8_t *out, size_t out_size, size_t needed) {
    return CHOOSE(decode)(in, in_size, out, out_size, needed);
}
