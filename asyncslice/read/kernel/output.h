/* An output while it is being filled. A copy is written as its rows are decoded. Any other output
 * collects its footprint in a box, and is sampled from that when the last slice has come. */
#pragma once

#include "codecs.h"
#include "intensity.h"
#include "resample.h"

typedef struct {
    const Output *output;
    const Footprint *footprint;
    Region region; /* What it touches of the row of tiles in hand. */
    /* Between the stack and the box, and on the way to the destination. One of them only casts. */
    Converter collecting, converter;
    Destination destination;
    Type stored;
    Box box; /* Without data for a copy. */
    uint8_t *box_memory;
    Image image; /* Without voxels unless there are intensity steps. */
    /* For a copy, the indices on each axis of the output that lie within the stack. */
    int64_t first[3], end[3];
} OutputState;

/* The state must have its output and footprint, and zeros elsewhere. */
Status output_begin(OutputState *state, const Plan *plan);
/* Where the box holds a region of a slice. The region may be widened to whole strips. */
RowView box_view(const OutputState *state, int64_t position, Region region);
/* Takes its part of some rows of the output's channel, which span the columns of its `region`. */
void output_take(OutputState *state, int64_t position, Region region, RowView view);
Status output_finish(OutputState *state, const Plan *plan);
/* For every state that has begun, even if that failed. */
void output_release(OutputState *state);
