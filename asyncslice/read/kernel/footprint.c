/* Which voxels and tiles of its stack an output touches. */
#include "resample.h"

bool is_copy(const Output *output) {
    for (Axis axis = 0; axis < 3; axis++) {
        const double *row = output->matrix[axis];
        if (!is_aligned(output, axis) || fabs(row[axis]) != 1 || row[3] != (int64_t)row[3])
            return false;
    }
    return !output->points[0];
}

static double dot(const double a[3], const double b[3]) {
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
}

/* As many as leave a coordinate within the stack below 2**30, and a fraction exact in float32. */
static int fraction_bits(const int32_t shape[3]) {
    return min64(24, __builtin_clz(shape[0] | shape[1] | shape[2]) - 2);
}

static void coordinate_range(const Plan *plan, const Output *output, int bits, Axis axis,
                             int64_t *low, int64_t *high) {
    float reach = elastic_reach(plan, output, axis);
    *high = reach ? ((int64_t)reach + 2) << bits : 0;
    *low = -*high;
    for (Axis along = 0; along < 3; along++) {
        int64_t first = coordinate_term(output, bits, axis, along, 0);
        int64_t last = coordinate_term(output, bits, axis, along, output->shape[along] - 1);
        *low += min64(first, last);
        *high += max64(first, last);
    }
}

/* Linear interpolation is the mean over one voxel's width. */
static int64_t find_reach(const Output *output, int bits, Axis axis) {
    if (is_nearest_along(output, axis))
        return 0;
    const double *row = output->matrix[axis];
    double step = output->flags & AREA ? sqrt(dot(row, row)) : 1;
    return llrint(fmin(fmax(step, 1), 2 * MAX_SIDE) * (1 << (bits - 1)));
}

/* False if the output lies outside what it may see of the stack. */
static bool find_box(Footprint *footprint, const Plan *plan, const Output *output) {
    const int32_t *shape = plan->stacks[output->stack].header.shape;
    int bits = footprint->fraction_bits;
    for (Axis axis = 0; axis < 3; axis++) {
        int64_t start = output->box_start[axis];
        int64_t end = output->box_shape[axis] ? start + output->box_shape[axis] : shape[axis];
        footprint->visible_first[axis] = start;
        footprint->visible_end[axis] = end;
        int64_t low, high, reach = footprint->reach[axis] = find_reach(output, bits, axis);
        coordinate_range(plan, output, bits, axis, &low, &high);
        bool repeats = axis == SLICE && output->flags & NEIGHBOURS;
        if (!repeats && (high < start << bits || low > end << bits))
            return false;
        if (reach) {
            low -= reach;
            high += reach - 1;
        }
        footprint->first[axis] = clamp(low >> bits, start, end - 1);
        footprint->count[axis] = clamp(high >> bits, start, end - 1) - footprint->first[axis] + 1;
    }
    return true;
}

/* A parallelepiped with a margin: its centre, plus from -1 to 1 times each of the vectors. The
 * first three are the output's axes, and the others the margin along those of the stack. */
typedef struct {
    double centre[3], vectors[6][3];
} Solid;

/* False if it is so large that rounding could misplace its faces. */
static bool find_solid(Solid *solid, const Footprint *footprint, const Plan *plan,
                       const Output *output) {
    *solid = (Solid){.centre = {0}};
    for (Axis axis = 0; axis < 3; axis++) {
        solid->centre[axis] = output->matrix[axis][3];
        for (Axis along = 0; along < 3; along++) {
            double half = output->matrix[axis][along] * ((output->shape[along] - 1) / 2.0);
            if (fabs(half) > MAX_SIDE)
                return false;
            solid->centre[axis] += solid->vectors[along][axis] = half;
        }
        /* A voxel reaches half its width from its centre, and coordinates are rounded. */
        double reach = fmax((double)footprint->reach[axis] / (1 << footprint->fraction_bits), 0.5);
        solid->vectors[3 + axis][axis] = reach + 0.53125 + elastic_reach(plan, output, axis);
    }
    if (output->flags & NEIGHBOURS) /* Any plane may repeat the first or the last slice. */
        solid->vectors[3 + SLICE][SLICE] = 0x1p33;
    return true;
}

/* Each pair of opposite faces is spanned by two of the vectors. The box has those of the margin. */
static void find_slabs(Footprint *footprint, const Solid *solid) {
    for (int first = 0; first < 3; first++)
        for (int second = first + 1; second < 6; second++) {
            const double *a = solid->vectors[first], *b = solid->vectors[second];
            Slab slab = {.normal = {a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2],
                                    a[0] * b[1] - a[1] * b[0]}};
            const double *normal = slab.normal;
            if (!(normal[0] && normal[1]) && !(normal[0] && normal[2]) && !(normal[1] && normal[2]))
                continue; /* A face of the box. */
            slab.centre = dot(normal, solid->centre);
            for (int vector = 0; vector < 6; vector++)
                slab.radius += fabs(dot(normal, solid->vectors[vector]));
            footprint->slabs[footprint->slab_count++] = slab;
        }
}

void find_footprint(Footprint *footprint, const Plan *plan, const Output *output) {
    footprint->fraction_bits = fraction_bits(plan->stacks[output->stack].header.shape);
    footprint->slab_count = 0;
    if (!find_box(footprint, plan, output)) {
        memset(footprint->first, 0, sizeof footprint->first);
        memset(footprint->count, 0, sizeof footprint->count);
        return;
    }
    bool is_rotated =
        !is_aligned(output, SLICE) || !is_aligned(output, ROW) || !is_aligned(output, COLUMN);
    Solid solid;
    if (is_rotated && find_solid(&solid, footprint, plan, output))
        find_slabs(footprint, &solid);
}

/* The indices from `first` to `last`, inclusive. */
typedef struct {
    double first, last;
} Interval;

/* Narrows the rows or the columns of a rectangle in a slice, given those on the `other` axis. */
static Interval narrow(const Footprint *footprint, double position, Axis axis, Interval own,
                       Interval other) {
    double middle = (other.first + other.last) / 2, half = (other.last - other.first) / 2;
    for (int at = 0; at < footprint->slab_count; at++) {
        const Slab *slab = footprint->slabs + at;
        double slope = slab->normal[axis], across = slab->normal[axis == ROW ? COLUMN : ROW];
        if (!slope)
            continue;
        double centre = slab->centre - slab->normal[SLICE] * position - across * middle;
        double radius = copysign(slab->radius + fabs(across) * half, slope);
        double first = (centre - radius) / slope, last = (centre + radius) / slope;
        own.first = first > own.first ? first : own.first;
        own.last = last < own.last ? last : own.last;
    }
    return (Interval){ceil(own.first), floor(own.last)};
}

Region touched_region(const Footprint *footprint, const StackHeader *stack, int64_t position,
                      int64_t tile_row) {
    const int64_t *first = footprint->first, *count = footprint->count;
    Interval rows = {max64(first[ROW], tile_row * stack->tile_height),
                     min64(first[ROW] + count[ROW], (tile_row + 1) * stack->tile_height) - 1};
    Interval columns = {first[COLUMN], first[COLUMN] + count[COLUMN] - 1};
    if (footprint->slab_count) {
        rows = narrow(footprint, position, ROW, rows, columns);
        columns = narrow(footprint, position, COLUMN, columns, rows);
    }
    if (rows.first > rows.last || columns.first > columns.last)
        return (Region){0};
    return (Region){rows.first, rows.last - rows.first + 1, columns.first,
                    columns.last - columns.first + 1};
}

void mark_tiles(uint8_t *marks, const Footprint *footprint, const StackHeader *stack,
                int64_t position) {
    int64_t top = footprint->first[ROW], columns = tile_columns(stack);
    int64_t end = divide_up(top + footprint->count[ROW], stack->tile_height);
    for (int64_t tile_row = top / stack->tile_height; tile_row < end; tile_row++) {
        Region region = touched_region(footprint, stack, position, tile_row);
        int64_t first = region.column / stack->tile_width;
        memset(marks + tile_row * columns + first, 1,
               divide_up(region.column + region.columns, stack->tile_width) - first);
    }
}

Status mark_chunks(const Plan *plan) {
    if (!footprints_are_valid(plan) || plan->target_count != plan->stack_count)
        return BAD_PLAN;
    for (const Output *output = plan->outputs; output < plan->outputs + plan->output_count;
         output++) {
        const StackHeader *stack = &plan->stacks[output->stack].header;
        const Target *marks = plan->targets + output->stack;
        int64_t tiles = tiles_per_slice(stack);
        if ((int64_t)marks->size != stack->shape[SLICE] * tiles)
            return BAD_PLAN;
        Footprint footprint;
        find_footprint(&footprint, plan, output);
        for (int64_t slice = 0; slice < footprint.count[SLICE]; slice++) {
            int64_t position = footprint.first[SLICE] + slice;
            mark_tiles(marks->data + position * tiles, &footprint, stack, position);
        }
    }
    return OK;
}
