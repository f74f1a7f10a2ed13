/* One tile of a slice, whatever its codec, as rows in the stored type. */
#pragma once

#include "codecs.h"

typedef struct {
    const StackHeader *stack;
    Codec codec;
    const uint8_t *bytes;
    uint8_t *decoded; /* Scratch memory, for a codec that cannot decode into the caller's rows. */
    Blosc blosc;
    Delta delta;
} Chunk;

/* Takes a checked frame. Rows count through all channels, and none from `end_row` on will be asked
 * for. The chunk must be closed even if this fails. */
Status chunk_open(Chunk *chunk, const Plan *plan, const StackHeader *stack, const uint8_t *frame,
                  size_t size, int64_t end_row);
/* Fills `view` with a region, or points it at the region until the next call. Regions must have the
 * same columns and be given the same view, unchanged, until `chunk_forget_rows`. */
Status chunk_rows(Chunk *chunk, Region region, RowView *view);
INLINE void chunk_forget_rows(Chunk *chunk) { delta_forget_rows(&chunk->delta); }
void chunk_close(Chunk *chunk);
