/* Blosc 1 frames of LZ4: a header, each block's offset, and the blocks. Shuffling sorts a block's
 * bytes into one plane for each byte of an item, and each plane may be a stream of its own. */
#include "codecs.h"

enum { SHUFFLED = 1, UNCOMPRESSED = 2, NOT_SPLIT = 16, LZ4 = 32 };
enum { FORMAT = 2, LZ4_FORMAT = 1, LEAST_SPLIT_ITEMS = 128 };

bool blosc_fits(const uint8_t *frame, size_t frame_size, size_t size) {
    return frame_size >= BLOSC_HEADER && load_u32(frame + 4) == size &&
           load_u32(frame + 12) == frame_size;
}

bool blosc_is_known(const uint8_t *frame, size_t item_size) {
    uint32_t block_size = load_u32(frame + 8);
    return frame[0] == FORMAT && frame[1] == LZ4_FORMAT &&
           (frame[2] & ~(UNCOMPRESSED | NOT_SPLIT)) == (LZ4 | SHUFFLED) && frame[3] == item_size &&
           block_size && block_size <= load_u32(frame + 4) && block_size % item_size == 0;
}

Status blosc_open(Blosc *blosc, const uint8_t *frame, size_t item_size, size_t needed) {
    *blosc = (Blosc){
        .frame = frame,
        .flags = frame[2],
        .size = load_u32(frame + 4),
        .block_size = load_u32(frame + 8),
        .frame_size = load_u32(frame + 12),
        .item_size = item_size,
        .needed = needed,
        .block = SIZE_MAX,
    };
    if (blosc->flags & UNCOMPRESSED)
        return blosc->frame_size == BLOSC_HEADER + blosc->size ? OK : MALFORMED;
    size_t blocks = (blosc->size + blosc->block_size - 1) / blosc->block_size;
    if (BLOSC_HEADER + 4 * blocks > blosc->frame_size)
        return MALFORMED;
    blosc->scratch = scratch_take(blosc->block_size);
    return blosc->scratch ? OK : NO_MEMORY;
}

void blosc_close(Blosc *blosc) {
    scratch_give(blosc->scratch);
    blosc->scratch = NULL;
}

/* A stream is its length and its bytes. One that is as long as its content is that content. */
static const uint8_t *decode_stream(const Blosc *blosc, size_t *at, uint8_t *room, size_t size,
                                    size_t needed) {
    if (*at + 4 > blosc->frame_size)
        return NULL;
    const uint8_t *stream = blosc->frame + *at + 4;
    size_t length = load_u32(stream - 4);
    *at += 4 + length;
    if (*at > blosc->frame_size)
        return NULL;
    if (length == size)
        return stream;
    return lz4_decode(stream, length, room, size, needed) ? room : NULL;
}

static Status decode_block(Blosc *blosc, size_t block) {
    size_t size = least(blosc->block_size, blosc->size - block * blosc->block_size);
    size_t items = size / blosc->item_size;
    size_t needed = blosc->needed - block * (blosc->block_size / blosc->item_size);
    size_t at = load_u32(blosc->frame + BLOSC_HEADER + 4 * block);
    bool split = blosc->item_size == 1 || (!(blosc->flags & NOT_SPLIT) &&
                                           size == blosc->block_size && items >= LEAST_SPLIT_ITEMS);
    const uint8_t **planes = blosc->planes;
    for (size_t byte = 0; byte < blosc->item_size; byte++) {
        if (split)
            planes[byte] = decode_stream(blosc, &at, blosc->scratch + byte * items, items, needed);
        else if (byte == 0)
            planes[0] = decode_stream(blosc, &at, blosc->scratch, size, size);
        else
            planes[byte] = planes[0] + byte * items;
        if (!planes[byte])
            return MALFORMED;
    }
    blosc->block = block;
    return OK;
}

INLINE void interleave(uint8_t *restrict out, const uint8_t *const *planes, size_t first,
                       size_t count, size_t item_size) {
    const uint8_t *restrict in[8];
    for (size_t byte = 0; byte < item_size; byte++)
        in[byte] = planes[byte] + first;
    for (size_t item = 0; item < count; item++)
        for (size_t byte = 0; byte < item_size; byte++)
            out[item * item_size + byte] = in[byte][item];
}

INLINE void unshuffle_loop(uint8_t *out, const Blosc *blosc, size_t first, size_t count) {
    switch (blosc->item_size) {
    case 1:
        memcpy(out, blosc->planes[0] + first, count);
        break;
    case 2:
        interleave(out, blosc->planes, first, count, 2);
        break;
    case 4:
        interleave(out, blosc->planes, first, count, 4);
        break;
    default:
        interleave(out, blosc->planes, first, count, 8);
    }
}
VECTORISED(unshuffle, (uint8_t *out, const Blosc *blosc, size_t first, size_t count),
           (out, blosc, first, count));

static Status enter_block(Blosc *blosc, size_t block) {
    return block == blosc->block ? OK : decode_block(blosc, block);
}

static Status copy_items(Blosc *blosc, size_t first, size_t count, uint8_t *out) {
    size_t block_items = blosc->block_size / blosc->item_size;
    for (size_t done = 0, taken; done < count; done += taken) {
        size_t within = (first + done) % block_items;
        TRY(enter_block(blosc, (first + done) / block_items));
        taken = least(count - done, block_items - within);
        unshuffle(out + done * blosc->item_size, blosc, within, taken);
    }
    return OK;
}

Status blosc_rows(Blosc *blosc, Region region, size_t width, Room *room) {
    size_t size = blosc->item_size, first = region.row * width + region.column;
    size_t count = (region.rows - 1) * width + region.columns;
    if (blosc->flags & UNCOMPRESSED) {
        *room = (Room){(uint8_t *)blosc->frame + BLOSC_HEADER + first * size, width * size};
        return OK;
    }
    if (size == 1 && first % blosc->block_size + count <= blosc->block_size) {
        TRY(enter_block(blosc, first / blosc->block_size));
        *room = (Room){(uint8_t *)blosc->planes[0] + first % blosc->block_size, width};
        return OK;
    }
    if (region.columns == width && room->stride == width * size)
        return copy_items(blosc, first, count, room->data);
    for (size_t row = 0; row < region.rows; row++)
        TRY(copy_items(blosc, first + row * width, region.columns,
                       room->data + row * room->stride));
    return OK;
}
