/* Walks an output row by row: pads what lies outside the stack, and samples the rest. */
#include "resample.h"

#include "row_buffer.h"

typedef struct {
    const Output *output;
    const Box *box;
    Sampler *sample;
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
    /* For an elastic row: its displacement, and which columns lie out of bounds. */
    Elastic elastic;
    uint8_t *outside;
} Resampler;

INLINE int64_t row_base(const Resampler *resampler, Axis axis, int64_t row) {
    return resampler->terms.plane[axis] + resampler->terms.rows[axis][row];
}

INLINE void start_row(Resampler *resampler, int64_t row) {
    Line *line = &resampler->line;
    for (Axis axis = 0; axis < 3; axis++) {
        int64_t base = row_base(resampler, axis, row) - resampler->origin[axis];
        if (axis == SLICE && !resampler->crosses_slices)
            base = clamp(base, 0, line->axes[axis].last);
        line->axes[axis].base = (uint32_t)base;
    }
    bool between_slices = line->axes[SLICE].base & line->axes[SLICE].fraction_mask;
    line->planar = !resampler->crosses_slices && !between_slices;
}

INLINE void sample_columns(Resampler *resampler, int64_t first, int64_t end) {
    _Alignas(64) uint8_t buffer[8 * LINE_BLOCK];
    const Converter *converter = &resampler->buffer.entering;
    for (int64_t column = first, count; column < end; column += count) {
        count = min64(end - column, LINE_BLOCK);
        uint8_t *out = buffer_column(&resampler->buffer, column);
        uint8_t *values = only_copies(converter) ? out : buffer;
        resampler->sample(resampler->box, &resampler->line, column, count, values);
        if (values != out)
            convert(converter, out, values, count);
    }
}

static void write_straight_rows(Resampler *resampler, int32_t plane, Span rows) {
    find_spans(resampler->spans, resampler->output, &resampler->terms, plane, rows,
               &resampler->bounds);
    for (int64_t row = rows.first; row < rows.end; row++) {
        Span span = resampler->spans[row];
        start_row(resampler, row);
        buffer_pad(&resampler->buffer, 0, span.first);
        sample_columns(resampler, span.first, span.end);
        buffer_pad(&resampler->buffer, span.end, resampler->width);
        buffer_end_row(&resampler->buffer);
    }
}

static VECTORISED(void, displace, (Resampler * resampler, Axis axis, int64_t row),
                  (resampler, axis, row)) {
    const float *restrict shifts = elastic_row(&resampler->elastic, axis, row);
    const int64_t *restrict terms = resampler->terms.columns[axis];
    int64_t base = row_base(resampler, axis, row);
    float voxel = 1 << resampler->line.fraction_bits;
    uint32_t *restrict short_terms = resampler->line.axes[axis].terms;
    uint8_t *restrict outside = resampler->outside;
    int64_t low = resampler->bounds.low[axis] - base, high = resampler->bounds.high[axis] - base;
    for (int64_t column = 0, width = resampler->width; column < width; column++) {
        float shift = shifts[column] * voxel;
        shift = shift < -0x1p30f ? -0x1p30f : shift;
        int64_t term = terms[column] + (int32_t)(shift > 0x1p30f ? 0x1p30f : shift);
        short_terms[column] = (uint32_t)term;
        outside[column] |= (term < low) | (term > high);
    }
}

static int64_t next_mark(const Resampler *resampler, int64_t from, int mark) {
    const uint8_t *found = memchr(resampler->outside + from, mark, resampler->width - from);
    return found ? found - resampler->outside : resampler->width;
}

static void write_elastic_row(Resampler *resampler, int64_t row) {
    start_row(resampler, row);
    int64_t slice = row_base(resampler, SLICE, row);
    bool misses = slice < resampler->bounds.low[SLICE] || slice > resampler->bounds.high[SLICE];
    memset(resampler->outside, misses && !resampler->crosses_slices, resampler->width);
    for (Axis axis = resampler->crosses_slices ? SLICE : ROW; axis < 3; axis++)
        displace(resampler, axis, row);
    for (int64_t column = 0, end; column < resampler->width; column = end) {
        int64_t first = next_mark(resampler, column, 0);
        end = next_mark(resampler, first, 1);
        buffer_pad(&resampler->buffer, column, first);
        sample_columns(resampler, first, end);
    }
    buffer_end_row(&resampler->buffer);
}

static void write_rows(Resampler *resampler, int32_t plane, Span rows,
                       const Destination *destination) {
    for (Axis axis = 0; axis < 3; axis++)
        resampler->terms.plane[axis] =
            coordinate_term(resampler->output, resampler->line.fraction_bits, axis, SLICE, plane);
    resampler->buffer.out = destination->data + plane * destination->plane_stride +
                            rows.first * destination->row_stride;
    if (!resampler->line.straight) {
        elastic_plane(&resampler->elastic, plane);
        for (int64_t row = rows.first; row < rows.end; row++)
            write_elastic_row(resampler, row);
    } else {
        write_straight_rows(resampler, plane, rows);
    }
    buffer_write(&resampler->buffer, true);
}

/* A tilted plane draws on more of the box than the cache holds, and the next plane on much the
 * same. So a few rows are taken through all planes before the next ones are. */
static void write_planes(Resampler *resampler, const Destination *destination) {
    enum { ROWS_AT_ONCE = 16 };
    const int32_t *shape = resampler->output->shape;
    int32_t at_once = resampler->crosses_slices ? ROWS_AT_ONCE : shape[ROW];
    for (int32_t top = 0; top < shape[ROW]; top += at_once)
        for (int32_t plane = 0; plane < shape[SLICE]; plane++)
            write_rows(resampler, plane, (Span){top, min64(top + at_once, shape[ROW])},
                       destination);
}

static VECTORISED(void, list_terms,
                  (int64_t *restrict terms, const Output *output, int bits, Axis axis, Axis along),
                  (terms, output, bits, axis, along)) {
    Progression progression = find_progression(output, bits, axis, along);
    int64_t first = term_at(progression, 0);
    for (int32_t index = 0, count = output->shape[along]; index < count; index++)
        terms[index] = progression.step ? term_at(progression, index) : first;
}

/* A column has a long term and a short one for each axis, and a mark. A row has
 * a long term for each axis, and a span. */
enum { BYTES_PER_COLUMN = 3 * (8 + 4) + 1, BYTES_PER_ROW = 3 * 8 + sizeof(Span) };

static void fill_terms(Resampler *resampler, void *memory) {
    int64_t width = resampler->width, height = resampler->output->shape[ROW];
    int64_t *of_columns = memory, *of_rows = of_columns + 3 * width;
    resampler->spans = (Span *)(of_rows + 3 * height);
    uint32_t *shorts = (uint32_t *)(resampler->spans + height);
    resampler->outside = (uint8_t *)(shorts + 3 * width);
    for (Axis axis = 0; axis < 3; axis++) {
        int64_t *terms = resampler->terms.columns[axis] = of_columns + axis * width;
        uint32_t *short_terms = resampler->line.axes[axis].terms = shorts + axis * width;
        resampler->terms.rows[axis] = of_rows + axis * height;
        list_terms(resampler->terms.rows[axis], resampler->output, resampler->line.fraction_bits,
                   axis, ROW);
        list_terms(terms, resampler->output, resampler->line.fraction_bits, axis, COLUMN);
        for (int64_t column = 0; column < width; column++)
            short_terms[column] = (uint32_t)terms[column];
    }
}

enum { PLANES_AHEAD = 2 };

static void place_box(Resampler *resampler, const Footprint *footprint) {
    Line *line = &resampler->line;
    int32_t voxel = 1 << footprint->fraction_bits;
    resampler->terms.fraction_bits = line->fraction_bits = footprint->fraction_bits;
    line->unit = 1.0f / voxel;
    int64_t strides[] = {resampler->box->slice_stride, resampler->box->row_stride, 1};
    for (Axis axis = 0; axis < 3; axis++) {
        bool interpolates = footprint->reach[axis];
        bool averages = interpolates && resampler->output->flags & AREA;
        int32_t to_centre = interpolates && !averages ? voxel / 2 : 0;
        resampler->origin[axis] = footprint->first[axis] * voxel + to_centre;
        line->axes[axis].last = (footprint->count[axis] - (averages ? 0 : 1)) * voxel;
        line->axes[axis].fraction_mask = interpolates ? voxel - 1 : 0;
        if (resampler->crosses_slices)
            line->ahead +=
                llrint(PLANES_AHEAD * resampler->output->matrix[axis][SLICE] + 0.5) * strides[axis];
    }
}

Status resample(const Plan *plan, const Output *output, const Footprint *footprint, const Box *box,
                const Converter *converter, const Destination *destination) {
    int64_t height = output->shape[ROW], width = output->shape[COLUMN];
    SCOPED float *sums = scratch_alloc(footprint->count[COLUMN] * sizeof(float));
    SCOPED float *weights = scratch_alloc(elastic_size(output));
    SCOPED void *terms = scratch_alloc(width * BYTES_PER_COLUMN + height * BYTES_PER_ROW);
    SCOPED uint8_t *rows = scratch_alloc(BUFFER_BYTES + width * sizeof(uint64_t));
    if (!sums || !weights || !terms || !rows)
        return NO_MEMORY;
    bool straight = !output->points[0];
    Resampler resampler = {
        .output = output,
        .box = box,
        .sample = output->flags & NEAREST    ? sample_nearest
                  : output->flags & BY_CLASS ? sample_classes
                  : output->flags & AREA     ? sample_area
                                             : sample_linear,
        .width = width,
        .crosses_slices = output->matrix[SLICE][COLUMN] || elastic_reach(plan, output, SLICE),
        .bounds = find_bounds(footprint, box, output),
        .line.straight = straight,
        .line.reach = footprint->reach,
        .line.along_rows =
            straight && !output->matrix[SLICE][COLUMN] && !output->matrix[ROW][COLUMN],
        .line.sums = sums,
    };
    place_box(&resampler, footprint);
    elastic_init(&resampler.elastic, plan, output, weights);
    buffer_init(&resampler.buffer, converter, width, rows);
    fill_terms(&resampler, terms);
    write_planes(&resampler, destination);
    return OK;
}
