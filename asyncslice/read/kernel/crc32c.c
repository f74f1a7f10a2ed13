/* CRC-32C: eight bytes a step from tables, or the processor's own instruction. */
#include "codecs.h"

/* The instruction takes three cycles but can start in each, so three lanes run side by side. */
enum { LANE = 1024 };
static const uint32_t POLYNOMIAL = 0x82F63B78;

/* What a byte adds when 0 to 7 more follow it; and when a lane follows a register's four. */
static uint32_t followed[8][256], past_lane[4][256];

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

#ifdef AVX2
static uint32_t skip_lane(uint32_t crc) {
    return past_lane[0][(uint8_t)crc] ^ past_lane[1][(uint8_t)(crc >> 8)] ^
           past_lane[2][(uint8_t)(crc >> 16)] ^ past_lane[3][crc >> 24];
}

AVX2 static uint32_t update_avx2(uint32_t crc, const uint8_t *data, size_t size) {
    for (; size >= 3 * LANE; data += 3 * LANE, size -= 3 * LANE) {
        uint64_t first = crc, second = 0, third = 0;
        for (size_t at = 0; at < LANE; at += 8) {
            first = _mm_crc32_u64(first, load_u64(data + at));
            second = _mm_crc32_u64(second, load_u64(data + LANE + at));
            third = _mm_crc32_u64(third, load_u64(data + 2 * LANE + at));
        }
        crc = skip_lane(skip_lane(first) ^ second) ^ third;
    }
    for (; size >= 8; data += 8, size -= 8)
        crc = _mm_crc32_u64(crc, load_u64(data));
    while (size--)
        crc = _mm_crc32_u8(crc, *data++);
    return crc;
}
#endif

uint32_t crc32c(const uint8_t *data, size_t size) { return ~CHOOSE(update)(~0u, data, size); }

void crc32c_prepare(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1 ? POLYNOMIAL : 0);
        followed[0][byte] = crc;
    }
    for (int more = 1; more < 8; more++)
        for (int byte = 0; byte < 256; byte++)
            followed[more][byte] = add_byte(followed[more - 1][byte], 0);
    /* The checksum is linear, so an entry is the sum of those of its bits. */
    static const uint8_t zeros[LANE];
    for (int bit = 0; bit < 32; bit++) {
        uint32_t *table = past_lane[bit / 8], moved = update_portable(1u << bit, zeros, LANE);
        for (int lower = 0; lower < 1 << bit % 8; lower++)
            table[1 << bit % 8 | lower] = table[lower] ^ moved;
    }
}
