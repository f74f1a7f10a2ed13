/* An output in the making. A copy is written as its rows are decoded. Any other output collects
 * its footprint in a box, and is sampled from that when the last slice has come. */
#ifndef ASYNCSLICE_OUTPUT_H
#define ASYNCSLICE_OUTPUT_H

#include "intensity.h"
#include "resample.h"

typedef struct {
    const Output *output;
    Footprint footprint;
    Converter converter;
    Canvas canvas;
    Box box;     /* Without data for a copy. */
    Image image; /* Without voxels unless there are intensity steps. */
    /* For a copy, the indices on each axis of the output that lie within the stack. */
    int64_t first[3], end[3];
} Draft;

/* The draft must have its output and footprint, and zeros elsewhere. */
Status draft_begin(Draft *draft, const Plan *plan);
/* Takes whole rows of the output's channel, from a slice of its footprint. */
void draft_take(Draft *draft, const Plan *plan, int64_t position, int64_t first_row, int64_t count,
                const uint8_t *rows);
Status draft_finish(Draft *draft, const Plan *plan);
/* Any draft may be released, any number of times. */
void draft_release(Draft *draft);

/* Whether the kernel can stay within every buffer while it follows the plan. */
bool plan_is_sound(const Plan *plan);

#endif
