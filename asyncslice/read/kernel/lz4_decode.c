/* The LZ4 block format: sequences of a token, literals, and a match that repeats earlier output.
 * Copies are made in whole vectors, and may run into the slack after either buffer. */
#include "codecs.h"

enum { LONG_LENGTH = 15, SHORTEST_MATCH = 4, STEP = 16 };

/* For each distance up to STEP, the most whole periods that fit in a vector, in bytes; and which
 * byte of the period each of the vector's bytes repeats. */
static const uint8_t STRIDES[STEP + 1] = {0, 16, 16, 15, 16, 15, 12, 14, 16,
                                          9, 10, 11, 12, 13, 14, 15, 16};

#define PLACES(period)                                                                             \
    {0 % period,  1 % period,  2 % period,  3 % period, 4 % period,  5 % period,                   \
     6 % period,  7 % period,  8 % period,  9 % period, 10 % period, 11 % period,                  \
     12 % period, 13 % period, 14 % period, 15 % period}
static const uint8_t PATTERNS[STEP + 1][STEP] = {
    {0},        PLACES(1),  PLACES(2),  PLACES(3),  PLACES(4),  PLACES(5),
    PLACES(6),  PLACES(7),  PLACES(8),  PLACES(9),  PLACES(10), PLACES(11),
    PLACES(12), PLACES(13), PLACES(14), PLACES(15), PLACES(16)};

/* A vector that repeats the first `period` bytes of `in`. */
INLINE Bytes16 repeat_portable(const uint8_t *in, size_t period) {
    Bytes16 repeated = *(const Bytes16 *)in;
    if (period < STEP)
        for (size_t place = 0; place < STEP; place++)
            repeated[place] = in[PATTERNS[period][place]];
    return repeated;
}

#ifdef VECTOR_NAME
VECTOR static inline Bytes16 repeat_vector(const uint8_t *in, size_t period) {
    return pick16(*(const Bytes16 *)in, *(const Bytes16 *)PATTERNS[period]);
}
#endif

/* Copies 64 bytes at a time, while `in` moves on by `step`. The two may overlap, if `out` is at
 * least 32 bytes ahead. */
INLINE void copy_wide(uint8_t *out, const uint8_t *in, size_t step, size_t length) {
    const uint8_t *end = out + length;
    do {
        *(Bytes32 *)out = *(const Bytes32 *)in;
        *(Bytes32 *)(out + 32) = *(const Bytes32 *)(in + 32);
        in += step;
        out += 64;
    } while (out < end);
}

INLINE void store_pattern(uint8_t *out, Bytes16 pattern, size_t stride, size_t length) {
    size_t done = 0;
    do {
        for (size_t count = 0; count < 4; count++, done += stride)
            memcpy(out + done, &pattern, STEP);
    } while (done < length);
}

/* A long match that is a run or lies far back, as are all that lz4_encode.c writes. It takes no
 * branch on which of the two it is. */
INLINE void copy_long_match(uint8_t *out, size_t distance, size_t length) {
    Bytes32 run = (Bytes32){0} + out[-1], runs[] = {run, run};
    copy_wide(out, distance == 1 ? (uint8_t *)runs : out - distance, distance == 1 ? 0 : 64,
              length);
}

/* Most matches end within their first vector. That one takes no branch on the distance, which the
 * processor could not predict. */
INLINE void copy_match(uint8_t *out, size_t distance, size_t length, bool use_vectors) {
    size_t period = min64(distance, STEP), done = STRIDES[period];
    Bytes16 first = CHOOSE(repeat, out - distance, period);
    memcpy(out, &first, STEP);
    if (length <= done)
        return;
    if (distance < STEP)
        store_pattern(out + done, first, done, length - done);
    else
        for (; done < length; done += STEP)
            memcpy(out + done, out + done - distance, STEP);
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

VECTORISED(bool, lz4_decode,
           (const uint8_t *in, size_t in_size, uint8_t *start, size_t out_size, size_t needed),
           (in, in_size, start, out_size, needed)) {
    const uint8_t *in_end = in + in_size;
    uint8_t *out = start, *out_end = start + out_size;
    uint8_t *enough = needed < out_size ? start + needed : out_end + 1;
    while (out < enough) {
        if (UNLIKELY(in >= in_end))
            return false;
        size_t token = *in++, length = token >> 4;
        if (length) { /* Seldom so in label maps, or in the high bytes of an image. */
            if (length == LONG_LENGTH && !extend_length(&in, in_end, &length))
                return false;
            if (UNLIKELY(length > (size_t)(in_end - in) || length > (size_t)(out_end - out)))
                return false;
            copy_wide(out, in, 64, length);
            in += length;
            out += length;
        }
        if (UNLIKELY(in + 2 > in_end)) /* The last sequence has no match. */
            return in == in_end && out == out_end;

        size_t distance = load_u16(in);
        in += 2;
        length = token & 15;
        if (length == LONG_LENGTH && !extend_length(&in, in_end, &length))
            return false;
        length += SHORTEST_MATCH;
        if (UNLIKELY(distance - 1 >= (size_t)(out - start) || length > (size_t)(out_end - out)))
            return false;
        if (length >= STEP && distance - 2 >= 2 * STEP - 2)
            copy_long_match(out, distance, length);
        else
            copy_match(out, distance, length, use_vectors);
        out += length;
    }
    return true;
}
