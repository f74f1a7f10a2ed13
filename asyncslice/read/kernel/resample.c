/* Walks an output row by row: pads what lies outside the stack, and samples the rest. */
#include "resample.h"

typedef struct {
    const Output *output;
    const Footprint *footprint;
    const Box *box;
    const Converter *converter;
    size_t item_size;
    int64_t width, limits[3];
    /* By axis of the stack. The terms of a row's columns, also cut to 32 bits: a sum that lies
     * within the stack is right even so. Then what the row itself adds. */
    int64_t *terms[3], *displaced[3];
    uint32_t *short_terms[3];
    int64_t base[3];
    int64_t crossings[3][2];
    bool crosses_slices;
} Walk;

static Line make_line(const Walk *walk, int64_t column) {
    const Footprint *footprint = walk->footprint;
    bool nearest = walk->output->flags & NEAREST;
    int bits = footprint->fraction_bits;
    int64_t one = 1 << bits;
    Line line = {.fraction_bits = bits, .unit = 1.0f / one};
    for (Axis axis = 0; axis < 3; axis++) {
        int64_t base = walk->base[axis] - footprint->first[axis] * one - (nearest ? 0 : one / 2);
        line.terms[axis] = walk->short_terms[axis] + column;
        line.last[axis] = (footprint->count[axis] - 1) * one;
        if (axis == SLICE && !walk->crosses_slices)
            base = clamp(base, 0, line.last[axis]);
        line.base[axis] = (uint32_t)base;
    }
    line.planar = !walk->crosses_slices && (nearest || line.base[SLICE] % one == 0);
    return line;
}

static void sample_columns(const Walk *walk, uint8_t *row, int64_t first, int64_t end) {
    union {
        _Alignas(64) uint8_t bytes[8 * LINE_BLOCK];
        float floats[LINE_BLOCK];
    } values;
    for (int64_t column = first, count; column < end; column += count) {
        count = least(end - column, LINE_BLOCK - column % LINE_BLOCK);
        Line line = make_line(walk, column);
        if (walk->output->flags & NEAREST)
            sample_nearest(walk->box, &line, count, values.bytes);
        else
            sample_linear(walk->box, &line, count, values.floats);
        convert(walk->converter, row + column * walk->item_size, values.bytes, count, false);
    }
}

static void pad_columns(const Walk *walk, uint8_t *row, int64_t first, int64_t end) {
    pad(walk->converter, row + first * walk->item_size, end - first);
}

static Axis first_bounded_axis(const Walk *walk) {
    return walk->output->flags & NEIGHBOURS ? ROW : SLICE;
}

/* The first column whose term times `sign` is at least `bound`. It lies near the last row's. */
static int64_t crossing(const int64_t *terms, int64_t width, int sign, int64_t bound,
                        int64_t column) {
    while (column > 0 && sign * terms[column - 1] >= bound)
        column--;
    while (column < width && sign * terms[column] < bound)
        column++;
    return column;
}

/* A straight row enters the stack once and leaves it once. */
static void write_straight_row(Walk *walk, uint8_t *row) {
    int64_t first = 0, end = walk->width;
    for (Axis axis = first_bounded_axis(walk); axis < 3; axis++) {
        int sign = walk->output->matrix[axis][COLUMN] < 0 ? -1 : 1;
        int64_t near = -walk->base[axis], far = walk->limits[axis] - walk->base[axis];
        int64_t bounds[] = {sign < 0 ? -far : near, (sign < 0 ? -near : far) + 1};
        int64_t *found = walk->crossings[axis];
        for (int side = 0; side < 2; side++)
            found[side] = crossing(walk->terms[axis], walk->width, sign, bounds[side], found[side]);
        first = greatest(first, found[0]);
        end = least(end, found[1]);
    }
    end = greatest(first, end);
    pad_columns(walk, row, 0, first);
    sample_columns(walk, row, first, end);
    pad_columns(walk, row, end, walk->width);
}

INLINE void mark_outside_loop(uint8_t *restrict outside, const Walk *walk, Axis axis) {
    const int64_t *restrict terms = walk->displaced[axis];
    uint32_t *restrict short_terms = walk->short_terms[axis];
    int64_t width = walk->width, low = -walk->base[axis], high = low + walk->limits[axis];
    for (int64_t column = 0; column < width; column++) {
        short_terms[column] = (uint32_t)terms[column];
        outside[column] |= (terms[column] < low) | (terms[column] > high);
    }
}
VECTORISED(mark_outside, (uint8_t * outside, const Walk *walk, Axis axis), (outside, walk, axis))

static int64_t next_mark(const uint8_t *marks, int64_t from, int64_t count, int mark) {
    const uint8_t *found = memchr(marks + from, mark, count - from);
    return found ? found - marks : count;
}

static void write_elastic_row(Walk *walk, Elastic *elastic, int64_t index, uint8_t *outside,
                              uint8_t *row) {
    memset(outside, 0, walk->width);
    for (Axis axis = first_bounded_axis(walk); axis < 3; axis++) {
        elastic_row(elastic, axis, index, walk->footprint->fraction_bits, walk->terms[axis],
                    walk->displaced[axis]);
        mark_outside(outside, walk, axis);
    }
    for (int64_t column = 0, end; column < walk->width; column = end) {
        int64_t first = next_mark(outside, column, walk->width, 0);
        end = next_mark(outside, first, walk->width, 1);
        pad_columns(walk, row, column, first);
        sample_columns(walk, row, first, end);
    }
}

/* Shares out `memory`, of which each column gets 3 * (8 + 8 + 4) bytes, and gives the rest. */
static uint8_t *fill_terms(Walk *walk, int64_t *memory) {
    int64_t width = walk->width;
    uint32_t *shorts = (uint32_t *)(memory + 6 * width);
    for (Axis axis = 0; axis < 3; axis++) {
        walk->terms[axis] = memory + axis * width;
        walk->displaced[axis] = memory + (3 + axis) * width;
        walk->short_terms[axis] = shorts + axis * width;
        for (int64_t column = 0; column < width; column++) {
            int64_t term =
                coordinate_term(walk->output, walk->footprint->fraction_bits, axis, COLUMN, column);
            walk->terms[axis][column] = term;
            walk->short_terms[axis][column] = (uint32_t)term;
        }
    }
    return (uint8_t *)(shorts + 3 * width);
}

static void write_plane(Walk *walk, Elastic *elastic, int64_t plane, uint8_t *marks,
                        const Canvas *canvas) {
    const Output *output = walk->output;
    int bits = walk->footprint->fraction_bits;
    int64_t corner[3];
    for (Axis axis = 0; axis < 3; axis++)
        corner[axis] = coordinate_term(output, bits, axis, SLICE, plane);
    if (elastic)
        elastic_plane(elastic, plane);
    for (int64_t index = 0; index < output->shape[ROW]; index++) {
        for (Axis axis = 0; axis < 3; axis++)
            walk->base[axis] = corner[axis] + coordinate_term(output, bits, axis, ROW, index);
        uint8_t *row = canvas->data + plane * canvas->plane_stride + index * canvas->row_stride;
        if (elastic)
            write_elastic_row(walk, elastic, index, marks, row);
        else
            write_straight_row(walk, row);
    }
}

Status resample(const Plan *plan, const Output *output, const Footprint *footprint, const Box *box,
                const Converter *converter, const Canvas *canvas) {
    Walk walk = {
        .output = output,
        .footprint = footprint,
        .box = box,
        .converter = converter,
        .item_size = canvas->item_size,
        .width = output->shape[COLUMN],
        .crosses_slices = output->matrix[SLICE][COLUMN] || elastic_reach(plan, output, SLICE),
    };
    for (Axis axis = 0; axis < 3; axis++)
        walk.limits[axis] = (int64_t)plan->stacks[output->stack].header.shape[axis]
                            << footprint->fraction_bits;
    Elastic elastic;
    if (output->points[0])
        TRY(elastic_open(&elastic, plan, output));
    int64_t *memory = scratch_take(walk.width * (3 * (8 + 8 + 4) + 1));
    if (memory) {
        uint8_t *marks = fill_terms(&walk, memory);
        for (int64_t plane = 0; plane < output->shape[SLICE]; plane++)
            write_plane(&walk, output->points[0] ? &elastic : NULL, plane, marks, canvas);
    }
    scratch_give(memory);
    if (output->points[0])
        elastic_close(&elastic);
    return memory ? OK : NO_MEMORY;
}
