/* Blosc 1 frames of LZ4: a header, each block's offset, and the blocks. Shuffling sorts a block's
 * bytes into one plane for each byte of an item, and each plane may be a stream of its own. */
#include "codecs.h"

enum { SHUFFLED = 1, UNCOMPRESSED = 2, NOT_SPLIT = 16, LZ4 = 32 };
enum { FORMAT = 2, LZ4_FORMAT = 1, LEAST_SPLIT_ITEMS = 128 };

static bool is_supported(const uint8_t *frame, size_t item_size) {
    uint32_t block_size = load_u32(frame + 8);
    return frame[0] == FORMAT && frame[1] == LZ4_FORMAT &&
           (frame[2] & ~(UNCOMPRESSED | NOT_SPLIT)) == (LZ4 | SHUFFLED) && frame[3] == item_size &&
           block_size && block_size <= load_u32(frame + 4) && block_size % item_size == 0;
}

Status blosc_open(Blosc *blosc, const uint8_t *frame, size_t frame_size, Pixels expected,
                  size_t needed) {
    size_t size = pixels_size(expected);
    if (frame_size < BLOSC_HEADER || load_u32(frame + 4) != size ||
        load_u32(frame + 12) != frame_size)
        return WRONG_SIZE;
    *blosc = (Blosc){
        .frame = frame,
        .flags = frame[2],
        .size = size,
        .block_size = is_supported(frame, expected.item_size) ? load_u32(frame + 8) : 0,
        .frame_size = frame_size,
        .item_size = expected.item_size,
        .needed = needed,
        .block = SIZE_MAX,
    };
    if (!blosc->block_size)
        return OK;
    if (blosc->flags & UNCOMPRESSED)
        return frame_size == BLOSC_HEADER + size ? OK : MALFORMED;
    return BLOSC_HEADER + 4 * (size_t)divide_up(size, blosc->block_size) <= frame_size ? OK
                                                                                       : MALFORMED;
}

/* A stream is its length and its bytes. One that is as long as its content is that content. */
static const uint8_t *decode_stream(const Blosc *blosc, size_t *at, uint8_t *out, size_t size,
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
    return lz4_decode(stream, length, out, size, needed) ? out : NULL;
}

static Status enter_block(Blosc *blosc, size_t block) {
    if (block == blosc->block)
        return OK;
    size_t size = min64(blosc->block_size, blosc->size - block * blosc->block_size);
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

/* Some rows of a block, which begin at the item `first` and are `width` items apart. */
typedef struct {
    size_t first, width, rows, columns;
} BlockRows;

INLINE void interleave(RowView out, const Blosc *blosc, BlockRows part, size_t item_size) {
    for (size_t row = 0; row < part.rows; row++) {
        uint8_t *restrict items = out.data + row * out.stride;
        const uint8_t *restrict planes[8];
        for (size_t byte = 0; byte < item_size; byte++)
            planes[byte] = blosc->planes[byte] + part.first + row * part.width;
        for (size_t item = 0; item < part.columns; item++)
            for (size_t byte = 0; byte < item_size; byte++)
                items[item * item_size + byte] = planes[byte][item];
    }
}

static VECTORISED(void, unshuffle, (RowView out, const Blosc *blosc, BlockRows part),
                  (out, blosc, part)) {
    FOR_SIZE(blosc->item_size, interleave, out, blosc, part);
}

/* For a row that lies in several blocks. */
static Status copy_items(Blosc *blosc, size_t first, size_t count, uint8_t *out) {
    size_t block_items = blosc->block_size / blosc->item_size;
    for (size_t done = 0, taken; done < count; done += taken) {
        size_t within = (first + done) % block_items;
        TRY(enter_block(blosc, (first + done) / block_items));
        taken = min64(count - done, block_items - within);
        unshuffle((RowView){out + done * blosc->item_size, 0}, blosc,
                  (BlockRows){within, 0, 1, taken});
    }
    return OK;
}

Status blosc_rows(Blosc *blosc, Region region, size_t width, RowView *view) {
    size_t size = blosc->item_size, first = region.row * width + region.column;
    if (blosc->flags & UNCOMPRESSED) {
        *view = (RowView){(uint8_t *)blosc->frame + BLOSC_HEADER + first * size, width * size};
        return OK;
    }
    size_t block_items = blosc->block_size / size;
    for (int64_t row = 0, rows; row < region.rows; row += rows, first += rows * width) {
        size_t within = first % block_items;
        RowView out = {view->data + row * view->stride, view->stride};
        if (within + region.columns > block_items) {
            rows = 1;
            TRY(copy_items(blosc, first, region.columns, out.data));
            continue;
        }
        rows = min64(region.rows - row, (block_items - within - region.columns) / width + 1);
        TRY(enter_block(blosc, first / block_items));
        if (size == 1 && rows == region.rows)
            *view = (RowView){(uint8_t *)blosc->planes[0] + within, width};
        else
            unshuffle(out, blosc, (BlockRows){within, width, rows, region.columns});
    }
    return OK;
}

/* Encoding. */

/* A block is whole rows of about so many items. A crop skips the blocks that it does not touch. */
enum { BLOCK_ITEMS = 8192 };
/* A stream that saves less is stored as it is, and then needs no decoding. */
enum { LEAST_SAVING_PERCENT = 3 };

static size_t block_rows(Pixels pixels) {
    return min64(max64(BLOCK_ITEMS / pixels.width, 16), pixels.rows);
}

size_t blosc_bound(Pixels pixels) {
    size_t blocks = divide_up(pixels.rows, block_rows(pixels));
    return BLOSC_HEADER + 4 * blocks * (1 + pixels.item_size) + lz4_bound(pixels_size(pixels));
}

INLINE void deinterleave(uint8_t *restrict out, const uint8_t *restrict in, size_t count,
                         size_t item_size) {
    for (size_t item = 0; item < count; item++)
        for (size_t byte = 0; byte < item_size; byte++)
            out[byte * count + item] = in[item * item_size + byte];
}

static VECTORISED(void, shuffle, (uint8_t *out, const uint8_t *in, size_t count, size_t item_size),
                  (out, in, count, item_size)) {
    FOR_SIZE(item_size, deinterleave, out, in, count);
}

/* Gives the stream's end. */
static uint8_t *encode_stream(const uint8_t *in, size_t size, size_t width, uint8_t *out,
                              uint8_t *scratch) {
    uint32_t length = lz4_encode(in, size, width, out + 4, scratch);
    if (100 * (size_t)length > (100 - LEAST_SAVING_PERCENT) * size)
        memcpy(out + 4, in, length = size);
    memcpy(out, &length, 4);
    return out + 4 + length;
}

/* Gives the frame's size. Blosc splits no last block that is shorter than the others. */
static size_t encode_blocks(Pixels pixels, size_t block_size, bool split, uint8_t *frame,
                            uint8_t *scratch) {
    size_t size = pixels_size(pixels);
    size_t blocks = divide_up(size, block_size);
    uint8_t *out = frame + BLOSC_HEADER + 4 * blocks;
    for (size_t block = 0; block < blocks; block++) {
        uint32_t offset = out - frame;
        memcpy(frame + BLOSC_HEADER + 4 * block, &offset, 4);
        size_t length = min64(block_size, size - block * block_size);
        size_t stream = split && length == block_size ? length / pixels.item_size : length;
        shuffle(scratch, pixels.data + block * block_size, length / pixels.item_size,
                pixels.item_size);
        for (size_t at = 0; at < length; at += stream)
            out = encode_stream(scratch + at, stream, pixels.width, out, scratch + block_size);
    }
    return out - frame;
}

Status blosc_encode(Pixels pixels, uint8_t *out, size_t *size) {
    size_t decoded_size = pixels_size(pixels);
    size_t block_items = block_rows(pixels) * pixels.width;
    size_t block_size = block_items * pixels.item_size;
    SCOPED uint8_t *scratch = scratch_alloc(block_size + lz4_scratch_size(block_size));
    if (!scratch)
        return NO_MEMORY;
    bool split = block_items >= LEAST_SPLIT_ITEMS;
    uint8_t flags = LZ4 | SHUFFLED | (split ? 0 : NOT_SPLIT);
    *size = encode_blocks(pixels, block_size, split, out, scratch);
    if (*size >= BLOSC_HEADER + decoded_size) {
        flags |= UNCOMPRESSED;
        *size = BLOSC_HEADER + decoded_size;
        memcpy(out + BLOSC_HEADER, pixels.data, decoded_size);
    }
    uint32_t header[] = {FORMAT | LZ4_FORMAT << 8 | flags << 16 | pixels.item_size << 24,
                         decoded_size, block_size, *size};
    memcpy(out, header, BLOSC_HEADER);
    return OK;
}
