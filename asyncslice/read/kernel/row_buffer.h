/* A few rows of an output between sampling and their destination. They stay in the first-level
 * cache, and leave it in whole cache lines, however wide a row is. */
#pragma once

#include "values.h"

/* Fewer bytes are not worth a call, and more would not be written while the next are sampled. */
enum { BUFFER_BYTES = 2048 };

/* Values are converted either as they enter or as they leave, and the other converter only copies.
 * `padding` is one value as it stands in between. Rows that follow each other at `out` come in
 * order, each filled from left to right. */
typedef struct {
    Converter entering, leaving;
    uint64_t padding;
    size_t item_size, width, count;
    uint8_t *data, *out;
} RowBuffer;

/* `memory` holds BUFFER_BYTES and a row of any type. */
void buffer_init(RowBuffer *buffer, const Converter *converter, size_t width, uint8_t *memory);

INLINE uint8_t *buffer_column(const RowBuffer *buffer, size_t column) {
    return buffer->data + (buffer->count + column) * buffer->item_size;
}
INLINE void buffer_pad(const RowBuffer *buffer, size_t first, size_t end) {
    if (first < end)
        fill(buffer_column(buffer, first), buffer->padding, end - first, buffer->item_size);
}

/* Writes all values, or only as many whole cache lines as there are. */
void buffer_write(RowBuffer *buffer, bool all);

INLINE void buffer_end_row(RowBuffer *buffer) {
    buffer->count += buffer->width;
    if (buffer->count * buffer->item_size >= BUFFER_BYTES)
        buffer_write(buffer, false);
}
