/* CRC-32C: eight bytes a step from tables, or the processor's own instructions. */
#include "codecs.h"

/* The instruction takes up to three cycles but can start in each, so three lanes run side by side.
 */
enum { LANE = 1024, SHORT_LANE = 128 };
static const uint32_t POLYNOMIAL = 0x82F63B78;

/* What a byte adds when 0 to 7 more follow it; and when a lane follows a register's four. */
static uint32_t followed[8][256], past_lane[4][256], past_short_lane[4][256];
/* Multiplying a low and a high word by these moves them 32 bytes on. */
static uint64_t folding[2];

static uint32_t add_byte(uint32_t crc, uint8_t byte) {
    return followed[0][(uint8_t)crc ^ byte] ^ crc >> 8;
}

static uint32_t update_portable(uint32_t crc, const uint8_t *data, size_t size) {
    for (; size >= 8; data += 8, size -= 8) {
        uint64_t word = load_u64(data) ^ crc;
        crc = 0;
        for (int place = 0; place < 8; place++)
            crc ^= followed[7 - place][(uint8_t)(word >> 8 * place)];
    }
    while (size--)
        crc = add_byte(crc, *data++);
    return crc;
}

#ifdef VECTOR_NAME
INLINE uint32_t skip_lane(uint32_t crc, size_t lane) {
    uint32_t (*past)[256] = lane == LANE ? past_lane : past_short_lane;
    return past[0][(uint8_t)crc] ^ past[1][(uint8_t)(crc >> 8)] ^ past[2][(uint8_t)(crc >> 16)] ^
           past[3][crc >> 24];
}

CRC INLINE uint32_t add_three_lanes(uint32_t crc, const uint8_t *data, size_t lane) {
    uint64_t first = crc, second = 0, third = 0;
    for (size_t at = 0; at < lane; at += 8) {
        first = crc32c_u64(first, load_u64(data + at));
        second = crc32c_u64(second, load_u64(data + lane + at));
        third = crc32c_u64(third, load_u64(data + 2 * lane + at));
    }
    return skip_lane(skip_lane(first, lane) ^ second, lane) ^ third;
}

#ifdef __x86_64__
#define CARRYLESS __attribute__((target("avx2,sse4.2,pclmul,vpclmulqdq")))

/* Gives 32 bytes that have the same checksum as `sum` followed by 32 more. */
CARRYLESS INLINE __m256i fold(__m256i sum, const uint8_t *more) {
    __m256i factors = _mm256_broadcastsi128_si256(_mm_loadu_si128((void *)folding));
    return _mm256_clmulepi64_epi128(sum, factors, 0x00) ^
           _mm256_clmulepi64_epi128(sum, factors, 0x11) ^ _mm256_loadu_si256((void *)more);
}

CARRYLESS INLINE uint64_t add_32_bytes(uint64_t crc, const void *data) {
    for (size_t at = 0; at < 32; at += 8)
        crc = crc32c_u64(crc, load_u64((const uint8_t *)data + at));
    return crc;
}

/* Carry-less multiplication runs in other units, and so takes three more lanes in the same time. */
CARRYLESS static uint32_t add_six_lanes(uint32_t crc, const uint8_t *data) {
    uint64_t sums[3] = {0};
    __m256i folded[3] = {0};
    for (size_t at = 0; at < LANE; at += 32)
        for (size_t lane = 0; lane < 3; lane++) {
            sums[lane] = add_32_bytes(sums[lane], data + lane * LANE + at);
            folded[lane] = fold(folded[lane], data + (3 + lane) * LANE + at);
        }
    for (size_t lane = 0; lane < 3; lane++)
        crc = skip_lane(crc, LANE) ^ sums[lane];
    for (size_t lane = 0; lane < 3; lane++)
        crc = skip_lane(crc, LANE) ^ add_32_bytes(0, folded + lane);
    return crc;
}
#endif

CRC static uint32_t update_vector(uint32_t crc, const uint8_t *data, size_t size) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("vpclmulqdq"))
        for (; size >= 6 * LANE; data += 6 * LANE, size -= 6 * LANE)
            crc = add_six_lanes(crc, data);
#endif
    for (; size >= 3 * LANE; data += 3 * LANE, size -= 3 * LANE)
        crc = add_three_lanes(crc, data, LANE);
    for (; size >= 3 * SHORT_LANE; data += 3 * SHORT_LANE, size -= 3 * SHORT_LANE)
        crc = add_three_lanes(crc, data, SHORT_LANE);
    for (; size >= 8; data += 8, size -= 8)
        crc = crc32c_u64(crc, load_u64(data));
    while (size--)
        crc = crc32c_u8(crc, *data++);
    return crc;
}
#endif

uint32_t crc32c(const uint8_t *data, size_t size) { return ~CHOOSE(update, ~0u, data, size); }

static const uint8_t zeros[LANE];

/* The checksum is linear, so an entry is the sum of those of its bits. */
static void prepare_skipping(uint32_t past[4][256], size_t lane) {
    for (int bit = 0; bit < 32; bit++) {
        uint32_t *table = past[bit / 8], moved = update_portable(1u << bit, zeros, lane);
        for (int lower = 0; lower < 1 << bit % 8; lower++)
            table[1 << bit % 8 | lower] = table[lower] ^ moved;
    }
}

__attribute__((constructor)) static void prepare_tables(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1 ? POLYNOMIAL : 0);
        followed[0][byte] = crc;
    }
    for (int more = 1; more < 8; more++)
        for (int byte = 0; byte < 256; byte++)
            followed[more][byte] = add_byte(followed[more - 1][byte], 0);
    folding[0] = update_portable(1, zeros, 32);
    folding[1] = update_portable(1, zeros, 24);
    prepare_skipping(past_lane, LANE);
    prepare_skipping(past_short_lane, SHORT_LANE);
}
