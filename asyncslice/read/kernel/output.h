/* An output in the making. A copy is written as its rows are decoded. Any other output collects
 * its footprint in a box, and is sampled from that when the last slice has come. */
#ifndef ASYNCSLICE_OUTPUT_H
#define ASYNCSLICE_OUTPUT_H

#include "codecs.h"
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
/* The rows of a draft's box at a slice, widened to whole strips. */
Room box_room(const Draft *draft, int64_t position);
/* Takes a region of the output's channel that spans its footprint's columns, from a slice of it. */
void draft_take(Draft *draft, const Plan *plan, int64_t position, Region region, Room room);
Status draft_finish(Draft *draft, const Plan *plan);
/* Any draft may be released, any number of times. */
void draft_release(Draft *draft);

/* Whether the kernel can stay within every buffer while it follows the plan. */
bool plan_is_sound(const Plan *plan);

#endif
