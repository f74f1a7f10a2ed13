/* An LZ4 encoder for quick decoding. That takes time for each sequence, and scans are full of short
 * matches that save little. So this takes only long ones: of the row above, or of the byte before.
 */
#include "codecs.h"

enum { LEAST_MATCH = 16, MAX_DISTANCE = 65535, LONG_LENGTH = 15, SHORTEST_MATCH = 4 };
/* The format asks that a block ends in so many literals. */
enum { LAST_LITERALS = 5 };
/* A load at any bit of a mask gives at least so many bits. */
enum { WINDOW = 56 };

/* Bit i says whether the 32 bytes differ at i. */
INLINE uint32_t compare_portable(const uint8_t *a, const uint8_t *b) {
    const uint64_t low_bits = 0x7F7F7F7F7F7F7F7F;
    uint32_t bits = 0;
    for (size_t at = 0; at < 32; at += 8) {
        uint64_t changes = load_u64(a + at) ^ load_u64(b + at);
        uint64_t tops = (((changes & low_bits) + low_bits) | changes) & ~low_bits;
        bits |= (uint32_t)(tops * 0x0002040810204081 >> 56) << at; /* Gathers the top bits. */
    }
    return bits;
}

#ifdef VECTOR_NAME
VECTOR static inline uint32_t compare_vector(const uint8_t *a, const uint8_t *b) {
    uint32_t equal = 0;
    for (size_t at = 0; at < 32; at += VECTOR_SIZE)
        equal |= mask_bits((Bytes)(*(const Bytes *)(a + at) == *(const Bytes *)(b + at))) << at;
    return ~equal;
}
#endif

/* Bit i of `mask` says that byte i does not repeat the one `distance` before it. So say all bits
 * from `end` on, for more than a window. */
INLINE void mark_changes(uint8_t *mask, const uint8_t *in, size_t end, size_t distance,
                         bool use_vectors) {
    memset(mask, 0xFF, end / 8 + 16);
    if (distance > MAX_DISTANCE || distance >= end)
        return;
    size_t at = distance / 8 * 8 + 8;
    uint8_t first = CHOOSE(compare, in + distance, in) << distance % 8 | ((1 << distance % 8) - 1);
    for (mask[distance / 8] = first; at < end; at += 32) {
        uint32_t bits = CHOOSE(compare, in + at, in + at - distance);
        memcpy(mask + at / 8, &bits, sizeof bits);
    }
    mask[end / 8] |= 0xFF << end % 8;
    memset(mask + end / 8 + 1, 0xFF, 4);
}

INLINE uint64_t changes_from(const uint8_t *mask, size_t at) {
    return load_u64(mask + at / 8) >> at % 8 | UINT64_MAX << WINDOW;
}

/* The bits at which LEAST_MATCH bytes in a row repeat. */
INLINE uint64_t match_starts(const uint8_t *mask, size_t at) {
    uint64_t repeats = ~changes_from(mask, at);
    for (int length = 1; length < LEAST_MATCH; length *= 2)
        repeats &= repeats >> min64(length, LEAST_MATCH - length);
    return repeats;
}

INLINE size_t match_length(const uint8_t *mask, size_t at) {
    for (size_t length = 0;; length += WINDOW) {
        size_t more = __builtin_ctzll(changes_from(mask, at + length));
        if (more < WINDOW)
            return length + more;
    }
}

/* What a length has beyond the 15 that the token holds. */
INLINE uint8_t *write_length(uint8_t *out, size_t length) {
    if (length < LONG_LENGTH)
        return out;
    for (length -= LONG_LENGTH; length >= 255; length -= 255)
        *out++ = 255;
    *out++ = length;
    return out;
}

INLINE uint8_t *write_literals(uint8_t *out, const uint8_t *in, size_t count) {
    *out++ = min64(count, LONG_LENGTH) << 4;
    out = write_length(out, count);
    memcpy(out, in, count);
    return out + count;
}

INLINE uint8_t *write_match(uint8_t *token, uint8_t *out, uint16_t distance, size_t length) {
    *token |= min64(length - SHORTEST_MATCH, LONG_LENGTH);
    memcpy(out, &distance, sizeof distance);
    return write_length(out + sizeof distance, length - SHORTEST_MATCH);
}

/* Greedy: the match that starts first, and of two the longer. */
VECTORISED(size_t, lz4_encode,
           (const uint8_t *in, size_t size, size_t width, uint8_t *start, uint8_t *scratch),
           (in, size, width, start, scratch)) {
    size_t end = max64((int64_t)size - LAST_LITERALS, 0), written = 0;
    uint8_t *above = scratch, *before = scratch + lz4_scratch_size(size) / 2, *out = start;
    mark_changes(above, in, end, width, use_vectors);
    mark_changes(before, in, end, 1, use_vectors);
    for (size_t at = 0; at < end;) {
        uint64_t starts = match_starts(above, at) | match_starts(before, at);
        if (!starts) {
            at += WINDOW - LEAST_MATCH + 1;
            continue;
        }
        at += __builtin_ctzll(starts);
        size_t copied = match_length(above, at), run = match_length(before, at);
        size_t length = max64(copied, run);
        out = write_match(out, write_literals(out, in + written, at - written),
                          copied > run ? width : 1, length);
        written = at += length;
    }
    return write_literals(out, in + written, size - written) - start;
}
