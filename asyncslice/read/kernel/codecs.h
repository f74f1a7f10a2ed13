/* Checksums and decoders. None trusts its input, which must be followed by readable slack. */
#ifndef ASYNCSLICE_CODECS_H
#define ASYNCSLICE_CODECS_H

#include "common.h"

/* Columns are decoded this many at a time. */
enum { STRIP = 32 };

/* Some of a chunk's items. They begin at a strip, and end with one or with the row. */
typedef struct {
    size_t row, rows, column, columns;
} Region;

/* Where a region's rows are, `stride` bytes apart. */
typedef struct {
    uint8_t *data;
    size_t stride;
} Room;

void crc32c_prepare(void);
/* The checksum of some bytes that have the checksum `before`, and then these. */
uint32_t crc32c_extend(uint32_t before, const uint8_t *data, size_t size);

/* Decodes an LZ4 block of `out_size` bytes, but may stop once the first `needed` are there.
 * Both buffers need SLACK. */
bool lz4_decode(const uint8_t *in, size_t in_size, uint8_t *out, size_t out_size, size_t needed);

enum { BLOSC_HEADER = 16 };

typedef struct {
    const uint8_t *frame;
    size_t frame_size, size, block_size, item_size, needed;
    uint8_t flags;
    size_t block; /* The one that `planes` hold. */
    const uint8_t *planes[8];
    uint8_t *scratch;
} Blosc;

/* Whether the frame's header states these sizes. */
bool blosc_fits(const uint8_t *frame, size_t frame_size, size_t size);
bool blosc_is_known(const uint8_t *frame, size_t item_size);
/* For a frame that fits and is known. Items from `needed` on will not be asked for. */
Status blosc_open(Blosc *blosc, const uint8_t *frame, size_t item_size, size_t needed);
/* Fills `room`, or points it at rows that are there already. */
Status blosc_rows(Blosc *blosc, Region region, size_t width, Room *room);
void blosc_close(Blosc *blosc);

enum { DELTA_HEADER = 12, DELTA_BAND = 32 };

INLINE size_t delta_bands(size_t rows) { return (rows + DELTA_BAND - 1) / DELTA_BAND; }
/* The bytes before the first band: the header, and where each band ends. */
INLINE size_t delta_head_size(size_t bands) { return DELTA_HEADER + 4 * bands; }

typedef struct {
    const uint8_t *frame, *next, *band_end, *above;
    size_t frame_size, item_size, width, rows;
    size_t row;             /* The one that `next` begins. */
    size_t column, columns; /* Those that `above` holds. */
} Delta;

void delta_prepare(void);
/* The readable bytes that must follow a frame: a row is decoded before its length is checked. */
size_t delta_slack(size_t width);
size_t delta_bound(size_t item_size, size_t width, size_t rows);
/* Writes a frame into `out`, which holds `delta_bound` bytes, and gives its size. */
Status delta_encode(const uint8_t *voxels, size_t item_size, size_t width, size_t rows,
                    uint8_t *out, size_t *size);
Status delta_open(Delta *delta, const uint8_t *frame, size_t frame_size, size_t item_size,
                  size_t width, size_t rows);
/* `room` needs SLACK. The next call builds on its last row, and so must be for the same columns,
 * unless `delta_forget_rows` comes between. */
Status delta_rows(Delta *delta, Region region, Room room);
void delta_forget_rows(Delta *delta);

#endif
