/* Walks an output row by row: pads what lies outside the stack, and samples the rest. */
#include "resample.h"

#include "row_buffer.h"

typedef struct {
    const Output *output;
    const Box *box;
    int64_t width;
    bool crosses_slices;
    Bounds bounds;
    Terms terms;
    /* What a coordinate in the stack exceeds one in the box by. */
    int64_t origin[3];
    /* Its terms are cut to 32 bits: a sum that lies within the stack is right even so. */
    Line line;
    RowBuffer buffer;
    Span *spans;
    /* For an elastic row: its columns' displaced terms, and which of them lie out of bounds. */
    Elastic *elastic;
    int64_t *displaced;
    uint8_t *outside;
} Walk;

INLINE int64_t row_base(const Walk *walk, Axis axis, int64_t row) {
    return walk->terms.plane[axis] + walk->terms.rows[axis][row];
}

INLINE void aim_line(Walk *walk, int64_t row) {
    Line *line = &walk->line;
    for (Axis axis = 0; axis < 3; axis++) {
        int64_t base = row_base(walk, axis, row) - walk->origin[axis];
        if (axis == SLICE && !walk->crosses_slices)
            base = clamp(base, 0, line->last[axis]);
        line->base[axis] = (uint32_t)base;
    }
    bool between_slices = line->base[SLICE] & ((1 << line->fraction_bits) - 1);
    line->planar = !walk->crosses_slices && (walk->output->flags & NEAREST || !between_slices);
}

INLINE void sample_columns(Walk *walk, int64_t first, int64_t end) {
    _Alignas(64) uint8_t room[8 * LINE_BLOCK];
    const Converter *converter = &walk->buffer.entering;
    for (int64_t column = first, count; column < end; column += count) {
        count = least(end - column, LINE_BLOCK);
        uint8_t *out = buffer_column(&walk->buffer, column);
        uint8_t *values = only_copies(converter) ? out : room;
        if (walk->output->flags & NEAREST)
            sample_nearest(walk->box, &walk->line, column, count, values);
        else
            sample_linear(walk->box, &walk->line, column, count, (float *)values);
        if (values != out)
            convert(converter, out, values, count, false);
    }
}

static void write_straight_plane(Walk *walk, int32_t plane) {
    find_spans(walk->spans, walk->output, &walk->terms, plane, &walk->bounds);
    for (int64_t row = 0; row < walk->output->shape[ROW]; row++) {
        Span span = walk->spans[row];
        aim_line(walk, row);
        buffer_pad(&walk->buffer, 0, span.first);
        sample_columns(walk, span.first, span.end);
        buffer_pad(&walk->buffer, span.end, walk->width);
        buffer_end_row(&walk->buffer);
    }
}

INLINE void mark_outside_loop(const Walk *walk, Axis axis, int64_t base) {
    const int64_t *restrict terms = walk->displaced;
    uint32_t *restrict short_terms = walk->line.terms[axis];
    uint8_t *restrict outside = walk->outside;
    int64_t low = walk->bounds.low[axis] - base, high = walk->bounds.high[axis] - base;
    for (int64_t column = 0, width = walk->width; column < width; column++) {
        short_terms[column] = (uint32_t)terms[column];
        outside[column] |= (terms[column] < low) | (terms[column] > high);
    }
}
VECTORISED(mark_outside, (const Walk *walk, Axis axis, int64_t base), (walk, axis, base));

static int64_t next_mark(const Walk *walk, int64_t from, int mark) {
    const uint8_t *found = memchr(walk->outside + from, mark, walk->width - from);
    return found ? found - walk->outside : walk->width;
}

static void write_elastic_row(Walk *walk, int64_t row) {
    aim_line(walk, row);
    memset(walk->outside, 0, walk->width);
    for (Axis axis = walk->output->flags & NEIGHBOURS ? ROW : SLICE; axis < 3; axis++) {
        elastic_row(walk->elastic, axis, row, walk->line.fraction_bits, walk->terms.columns[axis],
                    walk->displaced);
        mark_outside(walk, axis, row_base(walk, axis, row));
    }
    for (int64_t column = 0, end; column < walk->width; column = end) {
        int64_t first = next_mark(walk, column, 0);
        end = next_mark(walk, first, 1);
        buffer_pad(&walk->buffer, column, first);
        sample_columns(walk, first, end);
    }
    buffer_end_row(&walk->buffer);
}

static void write_plane(Walk *walk, int64_t plane, const Canvas *canvas) {
    for (Axis axis = 0; axis < 3; axis++)
        walk->terms.plane[axis] =
            coordinate_term(walk->output, walk->line.fraction_bits, axis, SLICE, plane);
    buffer_begin_plane(&walk->buffer, canvas->data + plane * canvas->plane_stride);
    if (walk->elastic) {
        elastic_plane(walk->elastic, plane);
        for (int64_t row = 0; row < walk->output->shape[ROW]; row++)
            write_elastic_row(walk, row);
    } else {
        write_straight_plane(walk, plane);
    }
    buffer_end_plane(&walk->buffer);
}

INLINE void list_terms_loop(int64_t *restrict terms, const Output *output, int bits, Axis axis,
                            Axis along) {
    Progression progression = find_progression(output, bits, axis, along);
    int64_t first = term_at(progression, 0);
    for (int32_t index = 0, count = output->shape[along]; index < count; index++)
        terms[index] = progression.step ? term_at(progression, index) : first;
}
VECTORISED(list_terms, (int64_t *terms, const Output *output, int bits, Axis axis, Axis along),
           (terms, output, bits, axis, along));

/* A column has a long term and a short one for each axis, a displaced term and a mark. A row has
 * a long term for each axis, and a span. */
enum { BYTES_PER_COLUMN = 3 * (8 + 4) + 8 + 1, BYTES_PER_ROW = 3 * 8 + sizeof(Span) };

static void fill_terms(Walk *walk, void *memory) {
    int64_t width = walk->width, height = walk->output->shape[ROW];
    int64_t *of_columns = memory, *of_rows = of_columns + 4 * width;
    walk->displaced = of_columns + 3 * width;
    walk->spans = (Span *)(of_rows + 3 * height);
    uint32_t *shorts = (uint32_t *)(walk->spans + height);
    walk->outside = (uint8_t *)(shorts + 3 * width);
    for (Axis axis = 0; axis < 3; axis++) {
        int64_t *terms = walk->terms.columns[axis] = of_columns + axis * width;
        uint32_t *short_terms = walk->line.terms[axis] = shorts + axis * width;
        walk->terms.rows[axis] = of_rows + axis * height;
        list_terms(walk->terms.rows[axis], walk->output, walk->line.fraction_bits, axis, ROW);
        list_terms(terms, walk->output, walk->line.fraction_bits, axis, COLUMN);
        for (int64_t column = 0; column < width; column++)
            short_terms[column] = (uint32_t)terms[column];
    }
}

static void place_box(Walk *walk, const Footprint *footprint) {
    int bits = footprint->fraction_bits;
    int64_t one = 1 << bits, to_centre = walk->output->flags & NEAREST ? 0 : one / 2;
    walk->terms.fraction_bits = walk->line.fraction_bits = bits;
    walk->line.unit = 1.0f / one;
    for (Axis axis = 0; axis < 3; axis++) {
        walk->origin[axis] = footprint->first[axis] * one + to_centre;
        walk->line.last[axis] = (int32_t)((footprint->count[axis] - 1) * one);
    }
}

Status resample(const Plan *plan, const Output *output, const Footprint *footprint, const Box *box,
                const Converter *converter, const Canvas *canvas) {
    Elastic elastic = {0};
    Walk walk = {
        .output = output,
        .box = box,
        .width = output->shape[COLUMN],
        .crosses_slices = output->matrix[SLICE][COLUMN] || elastic_reach(plan, output, SLICE),
        .bounds = find_bounds(footprint, box, converter, plan->stacks[output->stack].header.shape),
        .line.straight = !output->points[0],
        .elastic = output->points[0] ? &elastic : NULL,
    };
    place_box(&walk, footprint);
    if (walk.elastic)
        TRY(elastic_open(&elastic, plan, output));
    void *memory = scratch_take(walk.width * BYTES_PER_COLUMN + output->shape[ROW] * BYTES_PER_ROW);
    Status status = memory ? buffer_open(&walk.buffer, converter, walk.width) : NO_MEMORY;
    if (status == OK) {
        fill_terms(&walk, memory);
        for (int64_t plane = 0; plane < output->shape[SLICE]; plane++)
            write_plane(&walk, plane, canvas);
    }
    buffer_close(&walk.buffer);
    scratch_give(memory);
    elastic_close(&elastic);
    return status;
}
