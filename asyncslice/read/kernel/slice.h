/* One slice of a stack, whatever holds it, as rows in the stored type. Its caller marks the tiles
 * that it wants, fetches them, and then takes regions from one row of tiles after another. */
#pragma once

#include "chunk.h"

typedef struct {
    const Plan *plan;
    const Stack *stack;
    int64_t position, tile_rows, tile_columns, bytes_read;
    uint8_t *wanted; /* A byte for each tile. */
    /* The wanted chunks side by side, and where those of the next row of tiles begin. */
    uint8_t *bytes, *next;
    /* The row of tiles that is open, and its chunks by column. */
    int64_t tile_row;
    Chunk *chunks;
} Slice;

/* The slice must be closed even if this fails. */
Status slice_open(Slice *slice, const Plan *plan, const Stack *stack, int64_t position);
/* Reads the wanted chunks, neighbours in one call. */
Status slice_fetch(Slice *slice);
/* Checks the wanted chunks of a row of tiles. Every row that has any must be opened, in order. Rows
 * count through all channels of a tile, and none from `end_row` on will be asked for. */
Status slice_open_tile_row(Slice *slice, int64_t tile_row, int64_t end_row);
/* Fills `view` with a region of a channel, as far as it lies in wanted tiles, or points it at
 * the region until the next call. The region begins at a strip, and ends with one or with the row.
 * All of a channel's regions must have the same columns and be given the same view, unchanged. */
Status slice_rows(Slice *slice, int64_t channel, Region region, RowView *view);
void slice_close(Slice *slice);
