/* Everything that the other stages take for granted about a plan. */
#include "intensity.h"
#include "resample.h"

static bool is_within(int64_t value, int64_t low, int64_t high) {
    return low <= value && value <= high;
}

static bool is_part_of(int64_t first, int64_t count, size_t size) {
    return first >= 0 && count >= 0 && (size_t)(first + count) <= size;
}

static bool is_shape(const int32_t shape[3]) {
    return is_within(shape[0], 1, MAX_SIDE) && is_within(shape[1], 1, MAX_SIDE) &&
           is_within(shape[2], 1, MAX_SIDE) && (int64_t)shape[1] * shape[2] <= INT32_MAX;
}

bool stack_is_valid(const StackHeader *stack) {
    return is_within(stack->codec, 0, CODEC_COUNT - 1) &&
           is_within(stack->type, 0, TYPE_COUNT - 1) && is_within(stack->channels, 1, MAX_SIDE) &&
           is_shape(stack->shape) &&
           is_shape((int32_t[]){1, stack->tile_height, stack->tile_width}) &&
           (stack->codec != VOXELS || tiles_per_slice(stack) == 1);
}

/* Each step checks the ranges of its own values. */
static bool step_is_valid(const Step *step) {
    for (int at = 0; at < STEP_VALUES; at++)
        if (!isfinite(step->values[at]))
            return false;
    return step->kind == SKIP || find_step(step->kind);
}

static bool elastic_is_valid(const Plan *plan, const Output *output) {
    const int32_t *points = output->points;
    if (!points[0] && !points[1] && !points[2])
        return true;
    for (Axis along = 0; along < 3; along++)
        if (points[along] != 1 && !is_within(points[along], 4, MAX_ELASTIC_POINTS))
            return false;
    return is_part_of(output->first_point, 3 * points[0] * points[1] * points[2],
                      plan->point_count);
}

static bool geometry_is_valid(const Plan *plan, const Output *output) {
    for (Axis axis = 0; axis < 3; axis++)
        for (int along = 0; along < 4; along++)
            if (!(fabs(output->matrix[axis][along]) <= INT32_MAX))
                return false;
    if (!is_shape(output->shape) || !elastic_is_valid(plan, output))
        return false;
    if (__builtin_popcount(output->flags & (NEAREST | BY_CLASS | AREA)) > 1)
        return false;
    const double *slices = output->matrix[SLICE];
    return !(output->flags & NEIGHBOURS) ||
           (!slices[ROW] && !slices[COLUMN] && !elastic_reach(plan, output, SLICE));
}

static bool destination_is_valid(const Plan *plan, const Output *output) {
    if (!is_part_of(output->target, 1, plan->target_count) ||
        !is_within(output->type, 0, TYPE_COUNT - 1))
        return false;
    const Target *target = plan->targets + output->target;
    size_t size = type_size(output->type), capacity = target->size / size;
    if ((uintptr_t)target->data % size || !is_within(output->start, 0, capacity) ||
        !is_within(output->plane_stride, 0, INT64_MAX / MAX_SIDE / 8))
        return false;
    int64_t planes = output->shape[SLICE],
            plane = (int64_t)output->shape[ROW] * output->shape[COLUMN];
    return is_part_of(output->start, (planes - 1) * output->plane_stride + plane, capacity) &&
           (!output->step_count || planes * plane <= INT32_MAX);
}

static bool box_is_valid(const Output *output, const StackHeader *stack) {
    for (Axis axis = 0; axis < 3; axis++)
        if (!is_part_of(output->box_start[axis], output->box_shape[axis], stack->shape[axis]) ||
            output->box_start[axis] == stack->shape[axis])
            return false;
    return true;
}

static bool source_is_valid(const Plan *plan, const Output *output) {
    return is_part_of(output->stack, 1, plan->stack_count) &&
           is_part_of(output->channel, 1, plan->stacks[output->stack].header.channels) &&
           box_is_valid(output, &plan->stacks[output->stack].header) &&
           geometry_is_valid(plan, output);
}

bool footprints_are_valid(const Plan *plan) {
    bool valid = true;
    for (size_t at = 0; valid && at < plan->stack_count; at++)
        valid = stack_is_valid(&plan->stacks[at].header);
    for (size_t at = 0; valid && at < plan->point_count; at++)
        valid = fabsf(plan->points[at]) <= MAX_DISPLACEMENT;
    for (size_t at = 0; valid && at < plan->output_count; at++)
        valid = source_is_valid(plan, plan->outputs + at);
    return valid;
}

static bool output_is_valid(const Plan *plan, const Output *output) {
    return is_part_of(output->first_class, output->class_count, plan->class_count) &&
           is_part_of(output->first_step, output->step_count, plan->step_count) &&
           destination_is_valid(plan, output);
}

bool plan_is_valid(const Plan *plan) {
    bool valid = footprints_are_valid(plan);
    for (size_t at = 0; valid && at < plan->step_count; at++)
        valid = step_is_valid(plan->steps + at);
    for (size_t at = 0; valid && at < plan->output_count; at++)
        valid = output_is_valid(plan, plan->outputs + at);
    return valid;
}
