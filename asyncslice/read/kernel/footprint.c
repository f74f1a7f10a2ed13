#include <math.h>

#include "resample.h"

bool is_copy(const Output *output) {
    for (Axis axis = 0; axis < 3; axis++) {
        const double *row = output->matrix[axis];
        if (!is_aligned(output, axis) || fabs(row[axis]) != 1 || row[3] != (int64_t)row[3])
            return false;
    }
    return !output->points[0];
}

/* As many as leave a coordinate within the stack below 2**30, and a fraction exact in float32. */
static int fraction_bits(const int32_t shape[3]) {
    return least(24, __builtin_clz(shape[0] | shape[1] | shape[2]) - 2);
}

static void coordinate_range(const Plan *plan, const Output *output, int bits, Axis axis,
                             int64_t *low, int64_t *high) {
    float reach = elastic_reach(plan, output, axis);
    *high = reach ? ((int64_t)reach + 2) << bits : 0;
    *low = -*high;
    for (Axis along = 0; along < 3; along++) {
        int64_t first = coordinate_term(output, bits, axis, along, 0);
        int64_t last = coordinate_term(output, bits, axis, along, output->shape[along] - 1);
        *low += least(first, last);
        *high += greatest(first, last);
    }
}

Footprint find_footprint(const Plan *plan, const Output *output) {
    const int32_t *shape = plan->stacks[output->stack].header.shape;
    int bits = fraction_bits(shape);
    Footprint footprint = {.fraction_bits = bits};
    for (Axis axis = 0; axis < 3; axis++) {
        int64_t low, high, half = 1 << (bits - 1);
        coordinate_range(plan, output, bits, axis, &low, &high);
        bool repeats = axis == SLICE && output->flags & NEIGHBOURS;
        if (!repeats && (high < 0 || low > (int64_t)shape[axis] << bits))
            return (Footprint){.fraction_bits = bits};
        if (!(output->flags & NEAREST)) {
            low -= half;
            high += half - 1;
        }
        footprint.first[axis] = clamp(low >> bits, 0, shape[axis] - 1);
        footprint.count[axis] = clamp(high >> bits, 0, shape[axis] - 1) - footprint.first[axis] + 1;
    }
    return footprint;
}
