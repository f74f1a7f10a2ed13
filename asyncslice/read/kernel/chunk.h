/* One tile of a slice, whatever its codec, as rows in the stored type. */
#pragma once

#include "codecs.h"

typedef struct {
    const StackHeader *stack;
    const uint8_t *raw; /* All of its rows, if they need no more decoding. */
    uint8_t *scratch;   /* Its owner gives this back, even if opening fails. */
    int64_t channel;    /* The one that was last asked for. */
    Blosc blosc;
    Delta delta;
} Chunk;

INLINE Pixels tile_pixels(const StackHeader *stack) {
    return (Pixels){NULL, type_size(stack->type), stack->tile_width,
                    (size_t)stack->channels * stack->tile_height};
}

/* Takes a checked frame. No row from `end_row` on, counted through all channels, will be asked for.
 */
Status chunk_open(Chunk *chunk, const Plan *plan, const StackHeader *stack, const uint8_t *frame,
                  size_t size, int64_t end_row);
/* Fills `view` with a region, or points it at the region until the next call. Successive regions of
 * one channel must have the same columns and be given the same view, unchanged. */
Status chunk_rows(Chunk *chunk, int64_t channel, Region region, RowView *view);
