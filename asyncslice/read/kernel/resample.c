/* Walks an output row by row: pads what lies outside the stack, and samples the rest. */
#include "resample.h"

typedef struct {
    const Output *output;
    const Footprint *footprint;
    const Box *box;
    Converter converter;
    size_t item_size;
    int64_t width;
    bool crosses_slices;
    Elastic *elastic;
    uint8_t *outside, *row;
    /* The rest is by axis of the stack. What is sampled lies from `low` to `high`. */
    int64_t low[3], high[3];
    /* The terms of a row's columns, and what the row itself adds. The line has them cut to 32
     * bits: a sum that lies within the stack is right even so. */
    int64_t *terms[3], *displaced[3], base[3];
    Line line;
    int64_t crossings[3][2];
} Walk;

static void aim_line(Walk *walk) {
    Line *line = &walk->line;
    bool nearest = walk->output->flags & NEAREST;
    int64_t one = 1 << line->fraction_bits;
    for (Axis axis = 0; axis < 3; axis++) {
        int64_t base =
            walk->base[axis] - walk->footprint->first[axis] * one - (nearest ? 0 : one / 2);
        if (axis == SLICE && !walk->crosses_slices)
            base = clamp(base, 0, line->last[axis]);
        line->base[axis] = (uint32_t)base;
    }
    line->planar = !walk->crosses_slices && (nearest || !(line->base[SLICE] & (one - 1)));
}

static void sample_columns(const Walk *walk, int64_t first, int64_t end) {
    union {
        _Alignas(64) uint8_t bytes[8 * LINE_BLOCK];
        float floats[LINE_BLOCK];
    } values;
    for (int64_t column = first, count; column < end; column += count) {
        count = least(end - column, LINE_BLOCK);
        if (walk->output->flags & NEAREST)
            sample_nearest(walk->box, &walk->line, column, count, values.bytes);
        else
            sample_linear(walk->box, &walk->line, column, count, values.floats);
        convert(&walk->converter, walk->row + column * walk->item_size, values.bytes, count, false);
    }
}

static void pad_columns(const Walk *walk, int64_t first, int64_t end) {
    pad(&walk->converter, walk->row + first * walk->item_size, end - first);
}

static Axis first_bounded_axis(const Walk *walk) {
    return walk->output->flags & NEIGHBOURS ? ROW : SLICE;
}

/* The first column whose term times `sign` is at least `bound`. It lies near the last row's. */
static int64_t crossing(const int64_t *terms, int64_t width, int sign, int64_t bound,
                        int64_t column) {
    if (sign * terms[0] >= bound || sign * terms[width - 1] < bound)
        return sign * terms[0] >= bound ? 0 : width;
    while (column > 0 && sign * terms[column - 1] >= bound)
        column--;
    while (column < width && sign * terms[column] < bound)
        column++;
    return column;
}

/* A straight row enters the stack once and leaves it once. */
static void write_straight_row(Walk *walk) {
    int64_t first = 0, end = walk->width;
    for (Axis axis = first_bounded_axis(walk); axis < 3; axis++) {
        int sign = walk->output->matrix[axis][COLUMN] < 0 ? -1 : 1;
        int64_t near = walk->low[axis] - walk->base[axis],
                far = walk->high[axis] - walk->base[axis];
        int64_t bounds[] = {sign < 0 ? -far : near, (sign < 0 ? -near : far) + 1};
        int64_t *found = walk->crossings[axis];
        for (int side = 0; side < 2; side++)
            found[side] = crossing(walk->terms[axis], walk->width, sign, bounds[side], found[side]);
        first = greatest(first, found[0]);
        end = least(end, found[1]);
    }
    end = greatest(first, end);
    pad_columns(walk, 0, first);
    sample_columns(walk, first, end);
    pad_columns(walk, end, walk->width);
}

INLINE void mark_outside_loop(const Walk *walk, Axis axis) {
    const int64_t *restrict terms = walk->displaced[axis];
    uint32_t *restrict short_terms = walk->line.terms[axis];
    uint8_t *restrict outside = walk->outside;
    int64_t low = walk->low[axis] - walk->base[axis], high = walk->high[axis] - walk->base[axis];
    for (int64_t column = 0, width = walk->width; column < width; column++) {
        short_terms[column] = (uint32_t)terms[column];
        outside[column] |= (terms[column] < low) | (terms[column] > high);
    }
}
VECTORISED(mark_outside, (const Walk *walk, Axis axis), (walk, axis));

static int64_t next_mark(const Walk *walk, int64_t from, int mark) {
    const uint8_t *found = memchr(walk->outside + from, mark, walk->width - from);
    return found ? found - walk->outside : walk->width;
}

static void write_elastic_row(Walk *walk, int64_t index) {
    memset(walk->outside, 0, walk->width);
    for (Axis axis = first_bounded_axis(walk); axis < 3; axis++) {
        elastic_row(walk->elastic, axis, index, walk->line.fraction_bits, walk->terms[axis],
                    walk->displaced[axis]);
        mark_outside(walk, axis);
    }
    for (int64_t column = 0, end; column < walk->width; column = end) {
        int64_t first = next_mark(walk, column, 0);
        end = next_mark(walk, first, 1);
        pad_columns(walk, column, first);
        sample_columns(walk, first, end);
    }
}

/* With `bypass_cache`, each row is put together in `walk->row` and leaves in whole cache lines. */
static void write_plane(Walk *walk, int64_t plane, const Canvas *canvas, bool bypass_cache) {
    const Output *output = walk->output;
    int bits = walk->line.fraction_bits;
    int64_t corner[3];
    for (Axis axis = 0; axis < 3; axis++)
        corner[axis] = coordinate_term(output, bits, axis, SLICE, plane);
    if (walk->elastic)
        elastic_plane(walk->elastic, plane);
    for (int64_t index = 0; index < output->shape[ROW]; index++) {
        for (Axis axis = 0; axis < 3; axis++)
            walk->base[axis] = corner[axis] + coordinate_term(output, bits, axis, ROW, index);
        aim_line(walk);
        uint8_t *row = canvas->data + plane * canvas->plane_stride + index * canvas->row_stride;
        walk->row = bypass_cache ? walk->row : row;
        if (walk->elastic)
            write_elastic_row(walk, index);
        else
            write_straight_row(walk);
        if (bypass_cache)
            stream_copy(row, walk->row, canvas->row_stride);
    }
}

/* A row of the output; two long terms and a short one for each axis; and a mark. */
enum { BYTES_PER_COLUMN = 8 + 3 * (8 + 8 + 4) + 1 };

static void fill_terms(Walk *walk, uint8_t *memory) {
    int64_t width = walk->width, *longs = (int64_t *)memory + width;
    uint32_t *shorts = (uint32_t *)(longs + 6 * width);
    walk->row = memory;
    walk->outside = (uint8_t *)(shorts + 3 * width);
    for (Axis axis = 0; axis < 3; axis++) {
        walk->terms[axis] = longs + axis * width;
        walk->displaced[axis] = longs + (3 + axis) * width;
        walk->line.terms[axis] = shorts + axis * width;
        for (int64_t column = 0; column < width; column++) {
            int64_t term =
                coordinate_term(walk->output, walk->line.fraction_bits, axis, COLUMN, column);
            walk->terms[axis][column] = term;
            walk->line.terms[axis][column] = (uint32_t)term;
        }
    }
}

static void set_bounds(Walk *walk, const int32_t stack_shape[3]) {
    const int64_t *start = walk->footprint->first, *count = walk->footprint->count;
    int64_t one = 1 << walk->footprint->fraction_bits;
    Extent extent = {.end = {count[SLICE], count[ROW], count[COLUMN]}};
    trim_blank(walk->box, &walk->converter, &extent);
    for (Axis axis = 0; axis < 3; axis++) {
        int64_t first = extent.first[axis], end = extent.end[axis];
        walk->line.last[axis] = (int32_t)((count[axis] - 1) * one);
        walk->low[axis] = first > 0 ? (start[axis] + first) * one : 0;
        walk->high[axis] =
            end < count[axis] ? (start[axis] + end) * one - 1 : stack_shape[axis] * one;
    }
}

Status resample(const Plan *plan, const Output *output, const Footprint *footprint, const Box *box,
                const Converter *converter, const Canvas *canvas) {
    Elastic elastic = {0};
    Walk walk = {
        .output = output,
        .footprint = footprint,
        .box = box,
        .converter = *converter,
        .item_size = canvas->item_size,
        .width = output->shape[COLUMN],
        .crosses_slices = output->matrix[SLICE][COLUMN] || elastic_reach(plan, output, SLICE),
        .elastic = output->points[0] ? &elastic : NULL,
        .line = {.fraction_bits = footprint->fraction_bits,
                 .unit = 1.0f / (1 << footprint->fraction_bits)},
    };
    walk.converter.bypass_cache = false;
    set_bounds(&walk, plan->stacks[output->stack].header.shape);
    if (walk.elastic)
        TRY(elastic_open(&elastic, plan, output));
    uint8_t *memory = scratch_take(walk.width * BYTES_PER_COLUMN);
    if (memory) {
        fill_terms(&walk, memory);
        for (int64_t plane = 0; plane < output->shape[SLICE]; plane++)
            write_plane(&walk, plane, canvas, converter->bypass_cache);
    }
    scratch_give(memory);
    elastic_close(&elastic);
    return memory ? OK : NO_MEMORY;
}
