/* A few rows of an output between sampling and their canvas. They stay in the first-level cache,
 * and leave it in whole cache lines, however wide a row is. */
#ifndef ASYNCSLICE_BAND_H
#define ASYNCSLICE_BAND_H

#include "values.h"

/* Fewer bytes are not worth a call, and more would not be written while the next are sampled. */
enum { BAND_BYTES = 2048 };

/* Values are converted either as they enter or as they leave, and the other converter only copies.
 * `padding` is one value as it stands in between. */
typedef struct {
    Converter entering, leaving;
    uint64_t padding;
    size_t item_size, width, count;
    uint8_t *data, *out;
} Band;

Status band_open(Band *band, const Converter *converter, size_t width);
void band_close(Band *band);

/* A plane's rows come in order, each filled from left to right. */
INLINE void band_begin_plane(Band *band, uint8_t *out) { band->out = out; }
INLINE uint8_t *band_column(const Band *band, size_t column) {
    return band->data + (band->count + column) * band->item_size;
}
INLINE void band_pad(const Band *band, size_t first, size_t end) {
    if (first < end)
        fill(band_column(band, first), band->padding, end - first, band->item_size);
}
void band_write_lines(Band *band);
INLINE void band_end_row(Band *band) {
    band->count += band->width;
    if (band->count * band->item_size >= BAND_BYTES)
        band_write_lines(band);
}
void band_end_plane(Band *band);

#endif
