/* Copies rows into an output, or collects them in its box and samples that. */
#include "output.h"

static bool has_steps(const Plan *plan, const Output *output) {
    for (int32_t step = 0; step < output->step_count; step++)
        if (plan->steps[output->first_step + step].kind != SKIP)
            return true;
    return false;
}

static Destination target_destination(const Plan *plan, const Output *output) {
    size_t size = type_size(output->type);
    return (Destination){plan->targets[output->target].data + output->start * size, size,
                         output->shape[COLUMN] * size, output->plane_stride * size};
}

static Status begin_image(OutputState *state) {
    const int32_t *shape = state->output->shape;
    size_t row = shape[COLUMN] * sizeof(float), plane = shape[ROW] * row;
    state->image = (Image){scratch_alloc(shape[SLICE] * plane), shape, shape[SLICE] * plane / 4};
    state->destination = (Destination){(uint8_t *)state->image.voxels, sizeof(float), row, plane};
    return state->image.voxels ? OK : NO_MEMORY;
}

/* Rows are an odd number of cache lines apart, or a column's voxels would evict each other. The
 * samplers load one voxel beyond the footprint on each axis. */
static Status begin_box(OutputState *state, Type type) {
    const int64_t *count = state->footprint->count;
    int64_t lead = state->footprint->first[COLUMN] % STRIP; /* From the start of its strip. */
    int64_t columns = round_up(lead + count[COLUMN], STRIP);
    int64_t size = type_size(type),
            row = (round_up(columns * size, CACHE_LINE) | CACHE_LINE) / size;
    int64_t slice = row * count[ROW], next_slice = count[SLICE] > 1 ? slice : 0;
    if (slice > INT32_MAX || slice * (count[SLICE] + 2) > INT32_MAX)
        return NO_MEMORY;
    if (!(state->box_memory = scratch_alloc((slice * count[SLICE] + next_slice + row) * size)))
        return NO_MEMORY;
    state->box = (Box){state->box_memory + lead * size, type, row, .slice_stride = next_slice};
    return OK;
}

RowView box_view(const OutputState *state, int64_t position, Region region) {
    const Box *box = &state->box;
    const int64_t *first = state->footprint->first;
    int64_t size = type_size(box->type);
    int64_t index = (position - first[SLICE]) * box->slice_stride +
                    (region.row - first[ROW]) * box->row_stride + region.column - first[COLUMN];
    return (RowView){box->data + index * size, box->row_stride * size};
}

/* Where a copy has index `stored` of the stack. */
static int64_t copied_index(const Output *output, Axis axis, int64_t stored) {
    return (stored - (int64_t)output->matrix[axis][3]) * (int64_t)output->matrix[axis][axis];
}

static void pad_plane(const OutputState *state, int64_t plane) {
    const Destination *destination = &state->destination;
    const int64_t *first = state->first, *end = state->end;
    int64_t height = state->output->shape[ROW], width = state->output->shape[COLUMN], done = 0;
    uint8_t *start = destination->data + plane * destination->plane_stride;
    size_t size = destination->item_size;
    bool is_inside = first[SLICE] <= plane && plane < end[SLICE];
    /* Each margin runs from the end of one copied row to the start of the next. */
    int64_t rows_at_once = end[COLUMN] - first[COLUMN] == width ? end[ROW] - first[ROW] : 1;
    for (int64_t row = first[ROW]; is_inside && row < end[ROW]; row += rows_at_once) {
        fill(start + done * size, state->converter.padding, row * width + first[COLUMN] - done,
             size);
        done = (row + rows_at_once - 1) * width + end[COLUMN];
    }
    fill(start + done * size, state->converter.padding, height * width - done, size);
}

static void begin_copy(OutputState *state) {
    const Output *output = state->output;
    const Footprint *footprint = state->footprint;
    for (Axis axis = 0; axis < 3 && footprint->count[axis]; axis++) {
        int64_t start = copied_index(output, axis, footprint->first[axis]);
        int64_t stop =
            copied_index(output, axis, footprint->first[axis] + footprint->count[axis] - 1);
        bool repeats = axis == SLICE && output->flags & NEIGHBOURS;
        state->first[axis] = repeats ? 0 : min64(start, stop);
        state->end[axis] = repeats ? output->shape[axis] : max64(start, stop) + 1;
    }
    for (int64_t plane = 0; plane < output->shape[SLICE]; plane++)
        pad_plane(state, plane);
}

/* The type in which labels vote: a byte wherever that holds every class. */
static Type class_type(const Converter *converter) {
    bool are_bytes = converter->to == U8 || converter->has_byte_table ||
                     (converter->unchanged && converter->from == U8);
    return are_bytes ? U8 : I64;
}

/* The box gets the stored values in the type `kept`, and sampling gives the type `sampled`. */
static Type convert_after_sampling(OutputState *state, const Plan *plan, Type kept, Type sampled) {
    Converter whole = state->converter;
    converter_for_cast(&state->collecting, whole.from, kept, false);
    converter_init(&state->converter, plan, state->output, sampled, whole.to, whole.bypass_cache);
    state->converter.zero_stand_in = whole.zero_stand_in;
    return kept;
}

/* For sampling that must see the delivered classes, or the zeros among normalised values. */
static Type convert_before_sampling(OutputState *state, const Plan *plan, Type kept) {
    Converter whole = state->converter;
    converter_init(&state->collecting, plan, state->output, whole.from, kept, false);
    state->collecting.zero_stand_in = whole.zero_stand_in;
    converter_for_cast(&state->converter, kept, whole.to, whole.bypass_cache);
    state->converter.padding = whole.padding;
    return kept;
}

/* Splits the converter, which so far starts from the stack's type, and gives the box's type. */
static Type split_converter(OutputState *state, const Plan *plan) {
    int32_t flags = state->output->flags;
    Type stored = state->stored, voting = stored == U8 ? U8 : I64;
    if (flags & NEAREST)
        return convert_after_sampling(state, plan, stored, stored);
    if (flags & BY_CLASS && flags & MAP_WINNER)
        return convert_after_sampling(state, plan, voting, voting);
    if (flags & BY_CLASS)
        return convert_before_sampling(state, plan, class_type(&state->converter));
    if (flags & KEEP_ZEROS)
        return convert_before_sampling(state, plan, F32);
    Type interpolated = stored == U16 ? U16 : stored <= I16 ? I16 : F32;
    return convert_after_sampling(state, plan, interpolated, F32);
}

Status output_begin(OutputState *state, const Plan *plan) {
    const Output *output = state->output;
    Type stored = state->stored = plan->stacks[output->stack].header.type;
    if (has_steps(plan, output)) {
        converter_init(&state->converter, plan, output, stored, F32, false);
        state->converter.zero_stand_in = 0x1p-60f; /* Or it would count as 0 after the steps. */
        TRY(begin_image(state));
    } else {
        converter_init(&state->converter, plan, output, stored, output->type, plan->bypass_cache);
        state->destination = target_destination(plan, output);
    }
    if (is_copy(output) || !state->footprint->count[SLICE]) {
        begin_copy(state);
        return OK;
    }
    TRY(begin_box(state, split_converter(state, plan)));
    foreground_init(&state->box, output, &state->converter);
    return OK;
}

static void copy_to_plane(const OutputState *state, int64_t plane, Region part, RowView rows) {
    const Output *output = state->output;
    const Destination *destination = &state->destination;
    int64_t width = part.columns;
    bool mirrored = output->matrix[COLUMN][COLUMN] < 0;
    bool are_joined = width == output->shape[COLUMN] && !mirrored && output->matrix[ROW][ROW] > 0 &&
                      width * type_size(state->converter.from) == rows.stride;
    void (*convert_row)(const Converter *, uint8_t *, const uint8_t *, size_t) =
        mirrored ? convert_mirrored : convert;
    int64_t at_once = are_joined ? part.rows : 1;
    uint8_t *start = destination->data + plane * destination->plane_stride +
                     state->first[COLUMN] * destination->item_size;
    for (int64_t row = 0; row < part.rows; row += at_once)
        convert_row(&state->converter,
                    start + copied_index(output, ROW, part.row + row) * destination->row_stride,
                    rows.data + row * rows.stride, at_once * width);
}

/* Among neighbours, the stack's first and last slice also stand for those beyond them. */
static void copy_to_planes(const OutputState *state, int64_t position, Region part, RowView rows) {
    const Output *output = state->output;
    bool repeats = output->flags & NEIGHBOURS;
    bool is_first = repeats && position == state->footprint->visible_first[SLICE];
    bool is_last = repeats && position == state->footprint->visible_end[SLICE] - 1;
    int64_t start = copied_index(output, SLICE, is_first ? INT64_MIN / 4 : position);
    int64_t stop = copied_index(output, SLICE, is_last ? INT64_MAX / 4 : position);
    int64_t last = min64(max64(start, stop), output->shape[SLICE] - 1);
    for (int64_t plane = max64(min64(start, stop), 0); plane <= last; plane++)
        copy_to_plane(state, plane, part, rows);
}

static void collect_rows(OutputState *state, int64_t position, Region part, RowView rows) {
    RowView into = box_view(state, position, part);
    if (rows.data != into.data) /* Otherwise they were decoded there. */
        for (int64_t row = 0; row < part.rows; row++)
            convert(&state->collecting, into.data + row * into.stride,
                    rows.data + row * rows.stride, part.columns);
    foreground_add(&state->box, position, part, into);
}

void output_take(OutputState *state, int64_t position, Region region, RowView view) {
    Region part = state->region;
    int64_t end = min64(region.row + region.rows, part.row + part.rows);
    part.row = max64(region.row, part.row);
    part.rows = end - part.row;
    if (part.rows <= 0)
        return;
    view.data += (part.row - region.row) * view.stride +
                 (part.column - region.column) * type_size(state->stored);
    if (state->box.data)
        collect_rows(state, position, part, view);
    else
        copy_to_planes(state, position, part, view);
}

static Status finish_image(OutputState *state, const Plan *plan) {
    const Output *output = state->output;
    TRY(apply_steps(&state->image, plan->steps + output->first_step, output->step_count,
                    output->flags & KEEP_ZEROS));
    converter_for_cast(&state->converter, F32, output->type, plan->bypass_cache);
    Destination target = target_destination(plan, output);
    size_t count = state->image.count / output->shape[SLICE];
    for (int64_t plane = 0; plane < output->shape[SLICE]; plane++)
        convert(&state->converter, target.data + plane * target.plane_stride,
                (uint8_t *)(state->image.voxels + plane * count), count);
    return OK;
}

Status output_finish(OutputState *state, const Plan *plan) {
    const Output *output = state->output;
    if (state->box.data)
        TRY(resample(plan, output, state->footprint, &state->box, &state->converter,
                     &state->destination));
    scratch_free(state->box_memory); /* The steps may need as much again. */
    state->box_memory = NULL;
    return state->image.voxels ? finish_image(state, plan) : OK;
}

void output_release(OutputState *state) {
    scratch_free(state->box_memory);
    scratch_free(state->image.voxels);
}
