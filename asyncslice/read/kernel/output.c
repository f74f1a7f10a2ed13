#include "output.h"

static bool has_steps(const Plan *plan, const Output *output) {
    for (int32_t step = 0; step < output->step_count; step++)
        if (plan->steps[output->first_step + step].kind != SKIP)
            return true;
    return false;
}

static Canvas target_canvas(const Plan *plan, const Output *output) {
    size_t size = type_size(output->type);
    return (Canvas){plan->targets[output->target].data + output->start * size, size,
                    output->shape[COLUMN] * size, output->plane_stride * size};
}

static Status begin_image(Draft *draft) {
    const int32_t *shape = draft->output->shape;
    size_t row = shape[COLUMN] * sizeof(float), plane = shape[ROW] * row;
    draft->image = (Image){scratch_take(shape[SLICE] * plane), shape, shape[SLICE] * plane / 4};
    draft->canvas = (Canvas){(uint8_t *)draft->image.voxels, sizeof(float), row, plane};
    return draft->image.voxels ? OK : NO_MEMORY;
}

/* The bytes before a box's first voxel, from the start of its strip. */
static size_t box_lead(const Draft *draft) {
    return draft->footprint.first[COLUMN] % STRIP * type_size(draft->box.type);
}

/* Rows are an odd number of cache lines apart, or a column's voxels would evict each other. The
 * samplers load one voxel beyond the footprint on each axis. */
static Status begin_box(Draft *draft, Type type) {
    const int64_t *count = draft->footprint.count;
    int64_t columns = round_up(draft->footprint.first[COLUMN] % STRIP + count[COLUMN], STRIP);
    int64_t size = type_size(type),
            row = (round_up(columns * size, CACHE_LINE) | CACHE_LINE) / size;
    int64_t slice = row * count[ROW], next_slice = count[SLICE] > 1 ? slice : 0;
    if (slice > INT32_MAX || slice * (count[SLICE] + 2) > INT32_MAX)
        return NO_MEMORY;
    uint8_t *memory = scratch_take((slice * count[SLICE] + next_slice + row) * size);
    if (!memory)
        return NO_MEMORY;
    draft->box = (Box){memory, type, (int32_t)row, (int32_t)next_slice};
    draft->box.data += box_lead(draft);
    return OK;
}

static void release_box(Draft *draft) {
    if (draft->box.data)
        scratch_give(draft->box.data - box_lead(draft));
    draft->box.data = NULL;
}

Room box_room(const Draft *draft, int64_t position) {
    const Box *box = &draft->box;
    size_t size = type_size(box->type), slice = position - draft->footprint.first[SLICE];
    return (Room){box->data - box_lead(draft) + slice * box->slice_stride * size,
                  box->row_stride * size};
}

/* Where a copy has index `stored` of the stack. */
static int64_t copied_index(const Output *output, Axis axis, int64_t stored) {
    return (stored - (int64_t)output->matrix[axis][3]) * (int64_t)output->matrix[axis][axis];
}

static void pad_plane(const Draft *draft, int64_t plane) {
    const Canvas *canvas = &draft->canvas;
    const int64_t *first = draft->first, *end = draft->end;
    int64_t height = draft->output->shape[ROW], width = draft->output->shape[COLUMN], done = 0;
    uint8_t *start = canvas->data + plane * canvas->plane_stride;
    bool is_inside = first[SLICE] <= plane && plane < end[SLICE];
    /* Each margin runs from the end of one copied row to the start of the next. */
    int64_t rows_at_once = end[COLUMN] - first[COLUMN] == width ? end[ROW] - first[ROW] : 1;
    for (int64_t row = first[ROW]; is_inside && row < end[ROW]; row += rows_at_once) {
        pad(&draft->converter, start + done * canvas->item_size,
            row * width + first[COLUMN] - done);
        done = (row + rows_at_once - 1) * width + end[COLUMN];
    }
    pad(&draft->converter, start + done * canvas->item_size, height * width - done);
}

static void begin_copy(Draft *draft) {
    const Output *output = draft->output;
    const Footprint *footprint = &draft->footprint;
    for (Axis axis = 0; axis < 3 && footprint->count[axis]; axis++) {
        int64_t one = copied_index(output, axis, footprint->first[axis]);
        int64_t other =
            copied_index(output, axis, footprint->first[axis] + footprint->count[axis] - 1);
        bool repeats = axis == SLICE && output->flags & NEIGHBOURS;
        draft->first[axis] = repeats ? 0 : least(one, other);
        draft->end[axis] = repeats ? output->shape[axis] : greatest(one, other) + 1;
    }
    for (int64_t plane = 0; plane < output->shape[SLICE]; plane++)
        pad_plane(draft, plane);
}

Status draft_begin(Draft *draft, const Plan *plan) {
    const Output *output = draft->output;
    Type stored = plan->stacks[output->stack].header.type;
    if (output->flags & LOCATE) {
        converter_init(&draft->converter, plan, output, stored, I64, false);
        return begin_box(draft, stored);
    }
    bool copies = is_copy(output) || !draft->footprint.count[SLICE];
    Type from = copies || output->flags & NEAREST ? stored : F32;
    if (has_steps(plan, output)) {
        converter_init(&draft->converter, plan, output, from, F32, false);
        TRY(begin_image(draft));
    } else {
        converter_init(&draft->converter, plan, output, from, output->type, plan->bypass_cache);
        draft->canvas = target_canvas(plan, output);
    }
    if (!copies)
        return begin_box(draft, box_type(output, stored));
    begin_copy(draft);
    return OK;
}

/* Rows of a footprint, `stride` bytes apart. */
typedef struct {
    const uint8_t *data;
    int64_t first, count;
    size_t stride;
} Rows;

static void copy_rows(const Draft *draft, int64_t plane, Rows rows) {
    const Output *output = draft->output;
    const Canvas *canvas = &draft->canvas;
    int64_t width = draft->footprint.count[COLUMN];
    bool mirrored = output->matrix[COLUMN][COLUMN] < 0;
    bool are_joined = width == output->shape[COLUMN] && !mirrored && output->matrix[ROW][ROW] > 0 &&
                      width * type_size(draft->converter.from) == rows.stride;
    int64_t at_once = are_joined ? rows.count : 1;
    uint8_t *start =
        canvas->data + plane * canvas->plane_stride + draft->first[COLUMN] * canvas->item_size;
    for (int64_t row = 0; row < rows.count; row += at_once)
        convert(&draft->converter,
                start + copied_index(output, ROW, rows.first + row) * canvas->row_stride,
                rows.data + row * rows.stride, at_once * width, mirrored);
}

/* Among neighbours, the stack's first and last slice also stand for those beyond them. */
static void copy_to_planes(const Draft *draft, int64_t depth, int64_t position, Rows rows) {
    const Output *output = draft->output;
    bool repeats = output->flags & NEIGHBOURS;
    int64_t one = copied_index(output, SLICE, repeats && position == 0 ? INT64_MIN / 4 : position);
    int64_t other =
        copied_index(output, SLICE, repeats && position == depth - 1 ? INT64_MAX / 4 : position);
    int64_t last = least(greatest(one, other), output->shape[SLICE] - 1);
    for (int64_t plane = greatest(least(one, other), 0); plane <= last; plane++)
        copy_rows(draft, plane, rows);
}

static void collect_rows(const Draft *draft, Type stored, int64_t position, Rows rows) {
    const Box *box = &draft->box;
    const int64_t *first = draft->footprint.first;
    int64_t place =
        (position - first[SLICE]) * box->slice_stride + (rows.first - first[ROW]) * box->row_stride;
    if (rows.data == box->data + place * type_size(box->type)) /* They were decoded there. */
        return;
    for (int64_t row = 0; row < rows.count; row++, place += box->row_stride)
        cast(box->data + place * type_size(box->type), box->type, rows.data + row * rows.stride,
             stored, draft->footprint.count[COLUMN]);
}

void draft_take(Draft *draft, const Plan *plan, int64_t position, Region region, Room room) {
    const StackHeader *stack = &plan->stacks[draft->output->stack].header;
    const int64_t *first = draft->footprint.first, *count = draft->footprint.count;
    Rows rows = {.first = greatest(region.row, first[ROW]), .stride = room.stride};
    rows.count = least(region.row + region.rows, first[ROW] + count[ROW]) - rows.first;
    if (rows.count <= 0)
        return;
    rows.data = room.data + (rows.first - region.row) * room.stride +
                (first[COLUMN] - region.column) * type_size(stack->type);
    if (draft->box.data)
        collect_rows(draft, stack->type, position, rows);
    else
        copy_to_planes(draft, stack->shape[SLICE], position, rows);
}

static Status finish_image(Draft *draft, const Plan *plan) {
    const Output *output = draft->output;
    for (int32_t step = 0; step < output->step_count; step++)
        TRY(apply_step(&draft->image, plan->steps + output->first_step + step));
    converter_for_cast(&draft->converter, F32, output->type, plan->bypass_cache);
    Canvas target = target_canvas(plan, output);
    size_t count = draft->image.count / output->shape[SLICE];
    for (int64_t plane = 0; plane < output->shape[SLICE]; plane++)
        convert(&draft->converter, target.data + plane * target.plane_stride,
                (uint8_t *)(draft->image.voxels + plane * count), count, false);
    return OK;
}

Status draft_finish(Draft *draft, const Plan *plan) {
    const Output *output = draft->output;
    if (output->flags & LOCATE) {
        locate(output, &draft->footprint, &draft->box, &draft->converter,
               (int64_t *)target_canvas(plan, output).data);
        return OK;
    }
    if (draft->box.data)
        TRY(resample(plan, output, &draft->footprint, &draft->box, &draft->converter,
                     &draft->canvas));
    release_box(draft);
    return draft->image.voxels ? finish_image(draft, plan) : OK;
}

void draft_release(Draft *draft) {
    release_box(draft);
    scratch_give(draft->image.voxels);
    draft->image.voxels = NULL;
}
