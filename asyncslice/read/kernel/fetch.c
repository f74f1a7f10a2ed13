/* A chunk's bytes, from a file or from memory, and checked. */
#include <errno.h>
#include <unistd.h>

#include "chunk.h"

/* A smaller delta frame has no footer. */
enum { LEAST_WITH_FOOTER = 32768 };

static Status read_file(int descriptor, uint8_t *out, size_t size, uint64_t offset) {
    while (size) {
        ssize_t count = pread(descriptor, out, size, offset);
        if (count < 0 && errno == EINTR)
            continue;
        if (count <= 0)
            return count ? READ_FAILED : WRONG_SIZE;
        out += count;
        offset += count;
        size -= count;
    }
    return OK;
}

/* Puts some of a chunk's bytes in their place among its `bytes`. */
static Status read_part(Chunk *chunk, const ChunkEntry *entry, size_t start, size_t end) {
    const Stack *stack = chunk->stack;
    chunk->bytes_read += end - start;
    if (stack->descriptor >= 0)
        return read_file(stack->descriptor, chunk->bytes + start, end - start,
                         entry->offset + start);
    if (entry->offset + end > stack->size)
        return WRONG_SIZE;
    memcpy(chunk->bytes + start, stack->data + entry->offset + start, end - start);
    return OK;
}

/* Checks a chunk from `start` on, given the checksum of all that comes before. */
static Status check_rest(const Chunk *chunk, const ChunkEntry *entry, size_t start,
                         uint32_t before) {
    size_t end = entry->size - CHECKSUM_SIZE;
    uint32_t computed = crc32c_extend(before, chunk->bytes + start, end - start);
    if (computed != load_u32(chunk->bytes + end))
        return WRONG_CHECKSUM;
    return computed == entry->checksum ? OK : WRONG_CHUNK;
}

static Status fetch_whole(Chunk *chunk, const ChunkEntry *entry) {
    TRY(read_part(chunk, entry, 0, entry->size));
    return check_rest(chunk, entry, 0, 0);
}

/* Otherwise a band could be decoded from bytes that were not read. */
static bool are_in_order(const uint8_t *ends, size_t first, size_t last) {
    for (size_t band = first; band < last; band++)
        if (load_u32(ends + 4 * band) > load_u32(ends + 4 * (band + 1)))
            return false;
    return true;
}

/* The footer's last checksum leads on to the chunk's own, which ties the footer to the catalog and
 * each band to the footer. Where that fails the footer is absent or damaged, and the whole chunk
 * tells which. */
static Status fetch_bands(Chunk *chunk, const ChunkEntry *entry, size_t bands, size_t first,
                          size_t last) {
    size_t head_size = delta_head_size(bands);
    size_t footer = entry->size - CHECKSUM_SIZE - 4 * bands - head_size;
    const uint8_t *ends = chunk->bytes + footer + DELTA_HEADER, *checksums = ends + 4 * bands;
    TRY(read_part(chunk, entry, footer, entry->size));
    if (check_rest(chunk, entry, footer, load_u32(checksums + 4 * (bands - 1))) != OK)
        return fetch_whole(chunk, entry);

    size_t start = first ? load_u32(ends + 4 * (first - 1)) : 0, end = load_u32(ends + 4 * last);
    if (start >= end || end > footer || !are_in_order(ends, first, last))
        return MALFORMED;
    TRY(read_part(chunk, entry, start, end));
    uint32_t before = first ? load_u32(checksums + 4 * (first - 1)) : 0;
    if (crc32c_extend(before, chunk->bytes + start, end - start) != load_u32(checksums + 4 * last))
        return WRONG_CHECKSUM;
    memcpy(chunk->bytes, chunk->bytes + footer, head_size);
    return OK;
}

Status chunk_fetch(Chunk *chunk, const ChunkEntry *entry, size_t rows, size_t first_row,
                   size_t end_row) {
    /* No codec doubles its input, so a greater size is refused before memory is taken for it. */
    if (entry->size < CHECKSUM_SIZE || entry->size > 2 * rows * chunk->row_size + 4096 ||
        entry->offset > INT64_MAX / 2)
        return WRONG_SIZE;
    size_t slack = chunk->codec == DELTA ? delta_slack(chunk->stack->header.shape[COLUMN]) : 0;
    if (!(chunk->bytes = scratch_take(entry->size + slack)))
        return NO_MEMORY;
    size_t bands = delta_bands(rows), first = first_row / DELTA_BAND,
           last = (end_row - 1) / DELTA_BAND;
    /* The head and a footer take less than three heads. */
    bool may_have_footer = chunk->codec == DELTA && entry->size > LEAST_WITH_FOOTER &&
                           entry->size > 3 * delta_head_size(bands) + CHECKSUM_SIZE;
    if (may_have_footer && chunk->stack->descriptor >= 0 && last - first + 1 < bands)
        return fetch_bands(chunk, entry, bands, first, last);
    return fetch_whole(chunk, entry);
}
