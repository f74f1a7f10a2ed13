/* Walks an output row by row: pads what lies outside the stack, and samples the rest. */
#include "resample.h"

/* In one direction, a straight row is within the bounds from about the column
 * `(near - base) * pace` to `(far - base) * pace`. */
typedef struct {
    double near, far, pace;
} Passage;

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
    Bounds bounds;
    /* By axis of the stack: the terms of a row's columns, and what the row itself adds. The line
     * has them cut to 32 bits: a sum that lies within the stack is right even so. */
    int64_t *terms[3], *displaced[3], base[3];
    int64_t *row_terms[3];
    Line line;
    Passage passages[DIRECTIONS];
    /* The columns of `row` that may hold something other than padding. */
    int64_t written[2];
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
    if (first < end)
        pad(&walk->converter, walk->row + first * walk->item_size, end - first);
}

static Axis first_bounded_axis(const Walk *walk) {
    return walk->output->flags & NEIGHBOURS ? ROW : SLICE;
}

static Passage plan_passage(double start, double slope, int64_t low, int64_t high) {
    /* Far more than the terms' rounding, so that no column is lost. */
    const double margin = 1024, least_slope = 0x1p-30;
    double ends[] = {low - margin - start, high + margin - start};
    slope = fabs(slope) < least_slope ? least_slope : slope;
    return (Passage){ends[slope < 0], ends[slope > 0], 1 / slope};
}

#define IN_EACH_DIRECTION(z, y, x) {z, y, x, (y) + (x), (y) - (x)}

static void plan_passages(Walk *walk) {
    const double (*matrix)[4] = walk->output->matrix;
    double one = 1 << walk->line.fraction_bits;
    double starts[] = IN_EACH_DIRECTION(*walk->terms[0], *walk->terms[1], *walk->terms[2]);
    double slopes[] = IN_EACH_DIRECTION(matrix[0][COLUMN], matrix[1][COLUMN], matrix[2][COLUMN]);
    for (int way = 0; way < DIRECTIONS; way++)
        walk->passages[way] = plan_passage(starts[way], slopes[way] * one, walk->bounds.low[way],
                                           walk->bounds.high[way]);
    if (first_bounded_axis(walk) != SLICE)
        walk->passages[SLICE] = (Passage){-INFINITY, INFINITY, 1};
}

INLINE bool is_outside(const Walk *walk, int64_t column) {
    bool outside = false;
    for (Axis axis = first_bounded_axis(walk); axis < 3; axis++) {
        int64_t coordinate = walk->base[axis] + walk->terms[axis][column];
        outside |= (coordinate < walk->bounds.low[axis]) | (coordinate > walk->bounds.high[axis]);
    }
    return outside;
}

/* A straight row enters the bounds once and leaves them once. The stack's edges must be exact. */
static void find_span(const Walk *walk, int64_t *first, int64_t *end) {
    double z = walk->base[SLICE], y = walk->base[ROW], x = walk->base[COLUMN];
    double bases[] = IN_EACH_DIRECTION(z, y, x), enters = 0, leaves = walk->width - 1;
    for (int way = 0; way < DIRECTIONS; way++) {
        const Passage *passage = walk->passages + way;
        double near = (passage->near - bases[way]) * passage->pace;
        double far = (passage->far - bases[way]) * passage->pace;
        enters = near > enters ? near : enters;
        leaves = far < leaves ? far : leaves;
    }
    *first = *end = 0;
    if (enters > leaves)
        return;
    *first = walk->width - (int64_t)(walk->width - enters);
    *end = (int64_t)leaves + 1;
    while (*first < *end && is_outside(walk, *first))
        ++*first;
    while (*first < *end && is_outside(walk, *end - 1))
        --*end;
}

static void write_straight_row(Walk *walk) {
    int64_t first, end, *written = walk->written;
    find_span(walk, &first, &end);
    pad_columns(walk, written[0], least(first, written[1]));
    sample_columns(walk, first, end);
    pad_columns(walk, greatest(end, written[0]), written[1]);
    written[0] = first;
    written[1] = end;
}

INLINE void mark_outside_loop(const Walk *walk, Axis axis) {
    const int64_t *restrict terms = walk->displaced[axis];
    uint32_t *restrict short_terms = walk->line.terms[axis];
    uint8_t *restrict outside = walk->outside;
    int64_t low = walk->bounds.low[axis] - walk->base[axis],
            high = walk->bounds.high[axis] - walk->base[axis];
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

static void begin_row(Walk *walk, uint8_t *row) {
    walk->row = row;
    walk->written[0] = 0;
    walk->written[1] = walk->width;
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
            walk->base[axis] = corner[axis] + walk->row_terms[axis][index];
        aim_line(walk);
        uint8_t *row = canvas->data + plane * canvas->plane_stride + index * canvas->row_stride;
        if (!bypass_cache)
            begin_row(walk, row);
        if (walk->elastic)
            write_elastic_row(walk, index);
        else
            write_straight_row(walk);
        if (bypass_cache)
            stream_copy(row, walk->row, canvas->row_stride);
    }
}

/* A row of the output; two long terms and a short one for each axis; and a mark. */
enum { BYTES_PER_COLUMN = 8 + 3 * (8 + 8 + 4) + 1, BYTES_PER_ROW = 3 * 8 };

static void list_terms(const Output *output, int bits, Axis axis, Axis along,
                       int64_t *restrict terms) {
    bool varies = output->matrix[axis][along];
    int64_t first = coordinate_term(output, bits, axis, along, 0);
    for (int64_t index = 0; index < output->shape[along]; index++)
        terms[index] = varies ? coordinate_term(output, bits, axis, along, index) : first;
}

static void fill_terms(Walk *walk, uint8_t *memory) {
    int64_t width = walk->width, height = walk->output->shape[ROW];
    int64_t *longs = (int64_t *)memory + width, *of_rows = longs + 6 * width;
    uint32_t *shorts = (uint32_t *)(of_rows + 3 * height);
    begin_row(walk, memory);
    walk->outside = (uint8_t *)(shorts + 3 * width);
    for (Axis axis = 0; axis < 3; axis++) {
        int64_t *terms = walk->terms[axis] = longs + axis * width;
        uint32_t *short_terms = walk->line.terms[axis] = shorts + axis * width;
        walk->displaced[axis] = longs + (3 + axis) * width;
        walk->row_terms[axis] = of_rows + axis * height;
        list_terms(walk->output, walk->line.fraction_bits, axis, ROW, walk->row_terms[axis]);
        list_terms(walk->output, walk->line.fraction_bits, axis, COLUMN, terms);
        for (int64_t column = 0; column < width; column++)
            short_terms[column] = (uint32_t)terms[column];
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
    const int32_t *stack_shape = plan->stacks[output->stack].header.shape;
    walk.bounds = find_bounds(footprint, box, &walk.converter, stack_shape);
    for (Axis axis = 0; axis < 3; axis++)
        walk.line.last[axis] = (int32_t)((footprint->count[axis] - 1) << footprint->fraction_bits);
    if (walk.elastic)
        TRY(elastic_open(&elastic, plan, output));
    uint8_t *memory =
        scratch_take(walk.width * BYTES_PER_COLUMN + output->shape[ROW] * BYTES_PER_ROW);
    if (memory) {
        fill_terms(&walk, memory);
        plan_passages(&walk);
        for (int64_t plane = 0; plane < output->shape[SLICE]; plane++)
            write_plane(&walk, plane, canvas, converter->bypass_cache);
    }
    scratch_give(memory);
    elastic_close(&elastic);
    return memory ? OK : NO_MEMORY;
}
