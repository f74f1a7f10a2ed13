/* Checksums and decoders. None trusts its input, which must be followed by readable slack. */
#pragma once

#include "common.h"

/* Columns are decoded this many at a time. */
enum { STRIP = 32 };

uint32_t crc32c(const uint8_t *data, size_t size);

/* Decodes an LZ4 block of `out_size` bytes, but may stop once the first `needed` are there.
 * Both buffers need SLACK. */
bool lz4_decode(const uint8_t *in, size_t in_size, uint8_t *out, size_t out_size, size_t needed);

/* Writes an LZ4 block of long matches for rows of `width` bytes, and gives its size. The input
 * needs SLACK. `out` holds `lz4_bound` bytes, and `scratch` holds `lz4_scratch_size`. */
size_t lz4_encode(const uint8_t *in, size_t size, size_t width, uint8_t *out, uint8_t *scratch);
INLINE size_t lz4_bound(size_t size) { return size + size / 255 + 16; }
INLINE size_t lz4_scratch_size(size_t size) { return 2 * (size / 8 + 16); }

/* Rows of little-endian items. To a decoder it gives only the sizes. */
typedef struct {
    const uint8_t *data;
    size_t item_size, width, rows;
} Pixels;

INLINE size_t pixels_size(Pixels pixels) { return pixels.item_size * pixels.width * pixels.rows; }

enum { BLOSC_HEADER = 16 };

size_t blosc_bound(Pixels pixels);
/* Writes a frame into `out`, which holds `blosc_bound` bytes, and gives its size. */
Status blosc_encode(Pixels pixels, uint8_t *out, size_t *size);

typedef struct {
    const uint8_t *frame;
    size_t frame_size, size, block_size, item_size, needed;
    uint8_t flags;
    size_t block; /* The one that `planes` hold. */
    const uint8_t *planes[8];
    uint8_t *scratch;
} Blosc;

/* Items from `needed` on will not be asked for. If it leaves `block_size` 0, the frame is of a kind
 * that the kernel does not know. Otherwise the caller provides so many bytes of `scratch`. */
Status blosc_open(Blosc *blosc, const uint8_t *frame, size_t frame_size, Pixels expected,
                  size_t needed);
/* Fills `view`, or points it at rows that are there already. */
Status blosc_rows(Blosc *blosc, Region region, size_t width, RowView *view);

typedef struct {
    const uint8_t *frame, *next, *band_end, *above;
    size_t frame_size, item_size, width, rows;
    size_t row;             /* The one that `next` begins. */
    size_t column, columns; /* Those that `above` holds. */
} Delta;

/* The readable bytes that must follow a frame: a row is decoded before its length is checked. */
size_t delta_slack(size_t width);
size_t delta_bound(Pixels pixels);
/* Writes a frame into `out`, which holds `delta_bound` bytes, and gives its size. */
Status delta_encode(Pixels pixels, uint8_t *out, size_t *size);
Status delta_open(Delta *delta, const uint8_t *frame, size_t frame_size, Pixels expected);
/* The region must begin at a strip. Whole strips are written, so `view` needs SLACK. A call that
 * `continues` builds on the rows of the last, and so must be for the same columns. */
Status delta_rows(Delta *delta, Region region, RowView view, bool continues);
