/* Goes through each stack's slices in order. A chunk is read once, and its rows go to every output
 * that touches it, so memory follows the outputs and not the stack. */
#include <errno.h>
#include <stdlib.h>

#include "output.h"
#include "slice.h"

/* So few bytes are decoded at once that they reach the next stage in the first-level cache. */
enum { BYTES_AT_ONCE = 8192 };

typedef struct {
    const Plan *plan;
    /* Those before `finished` are done, those from `begun` on have not been reached, and the others
     * are open. */
    OutputState **states;
    size_t finished, begun;
    Result result;
} Execution;

static int64_t first_slice(const OutputState *state) { return state->footprint->first[SLICE]; }

static int64_t end_slice(const OutputState *state) {
    return first_slice(state) + state->footprint->count[SLICE];
}

static int compare_states(const void *left, const void *right) {
    const OutputState *a = *(OutputState *const *)left, *b = *(OutputState *const *)right;
    if (a->output->stack != b->output->stack)
        return a->output->stack < b->output->stack ? -1 : 1;
    if (first_slice(a) != first_slice(b))
        return first_slice(a) < first_slice(b) ? -1 : 1;
    return a < b ? -1 : 1;
}

/* If the process dies or stalls here, its parent can tell on which sample. */
static void note_progress(Execution *run, const OutputState *state) {
    run->result.output = state->output - run->plan->outputs;
    if (run->plan->progress)
        *run->plan->progress = state->output->sample;
}

/* The least channel above `previous` that is wanted of this row of tiles, or MAX_SIDE. */
static int64_t next_channel(const Execution *run, int64_t previous) {
    int64_t channel = MAX_SIDE;
    for (size_t at = run->finished; at < run->begun; at++)
        if (run->states[at]->region.rows && run->states[at]->output->channel > previous)
            channel = min64(channel, run->states[at]->output->channel);
    return channel;
}

/* What is wanted of a channel. `sole` becomes the output that wants it, or NULL if several do. */
static Region wanted_region(const Execution *run, int64_t channel, int64_t width,
                            OutputState **sole) {
    int64_t top = MAX_SIDE, bottom = 0, left = MAX_SIDE, right = 0;
    for (size_t at = run->finished; at < run->begun; at++) {
        OutputState *state = run->states[at];
        Region region = state->region;
        if (!region.rows || state->output->channel != channel)
            continue;
        *sole = bottom ? NULL : state;
        top = min64(top, region.row);
        bottom = max64(bottom, region.row + region.rows);
        left = min64(left, region.column);
        right = max64(right, region.column + region.columns);
    }
    left -= left % STRIP;
    return (Region){top, bottom - top, left, min64(round_up(right, STRIP), width) - left};
}

static Status deliver_region(Execution *run, Slice *slice, int64_t channel, Region region,
                             RowView view) {
    TRY(slice_rows(slice, channel, region, &view));
    for (size_t at = run->finished; at < run->begun; at++)
        if (run->states[at]->output->channel == channel)
            output_take(run->states[at], slice->position, region, view);
    return OK;
}

static Status deliver_in_parts(Execution *run, Slice *slice, int64_t channel, Region region) {
    size_t stride = region.columns * type_size(slice->stack->header.type);
    int64_t at_once = max64(BYTES_AT_ONCE / stride, 1), end = region.row + region.rows;
    SCOPED uint8_t *rows = scratch_alloc(at_once * stride);
    for (; rows && region.row < end; region.row += at_once) {
        region.rows = min64(at_once, end - region.row);
        TRY(deliver_region(run, slice, channel, region, (RowView){rows, stride}));
    }
    return rows ? OK : NO_MEMORY;
}

/* Rows that only one box wants, as they are stored, are decoded straight into it. */
static Status deliver_channel(Execution *run, Slice *slice, int64_t channel) {
    const StackHeader *stack = &slice->stack->header;
    OutputState *sole = NULL;
    Region region = wanted_region(run, channel, stack->shape[COLUMN], &sole);
    if (sole && sole->box.data && only_copies(&sole->collecting))
        return deliver_region(run, slice, channel, region, box_view(sole, slice->position, region));
    return deliver_in_parts(run, slice, channel, region);
}

static Status deliver_tile_row(Execution *run, Slice *slice, int64_t tile_row) {
    const StackHeader *stack = &slice->stack->header;
    int64_t end_row = 0; /* In a chunk, whose rows count through all channels. */
    for (size_t at = run->finished; at < run->begun; at++) {
        OutputState *state = run->states[at];
        Region region = touched_region(state->footprint, stack, slice->position, tile_row);
        int64_t shift = (state->output->channel - tile_row) * stack->tile_height;
        if (region.rows)
            end_row = max64(end_row, region.row + region.rows + shift);
        state->region = region;
    }
    if (!end_row)
        return OK;
    TRY(slice_open_tile_row(slice, tile_row, end_row));
    for (int64_t channel = -1; (channel = next_channel(run, channel)) < MAX_SIDE;)
        TRY(deliver_channel(run, slice, channel));
    return OK;
}

static Status deliver_slice(Execution *run, Slice *slice) {
    for (size_t at = run->finished; at < run->begun; at++)
        mark_tiles(slice->wanted, run->states[at]->footprint, &slice->stack->header,
                   slice->position);
    TRY(slice_fetch(slice));
    for (int64_t tile_row = 0; tile_row < slice->tile_rows; tile_row++)
        TRY(deliver_tile_row(run, slice, tile_row));
    return OK;
}

static Status read_slice(Execution *run, const Stack *stack, int64_t position) {
    note_progress(run, run->states[run->finished]);
    Slice slice;
    Status status = slice_open(&slice, run->plan, stack, position);
    if (status == OK)
        status = deliver_slice(run, &slice);
    run->result.error_number = errno;
    run->result.position = position;
    run->result.bytes_read += slice.bytes_read;
    slice_close(&slice);
    return status;
}

static Status begin_outputs(Execution *run, int32_t stack, int64_t position) {
    while (run->begun < run->plan->output_count) {
        OutputState *state = run->states[run->begun];
        if (state->output->stack != stack || first_slice(state) > position)
            break;
        run->begun++;
        note_progress(run, state);
        TRY(output_begin(state, run->plan));
    }
    return OK;
}

/* Finishes the open outputs that need no slice from `position` on. */
static Status finish_outputs(Execution *run, int64_t position) {
    for (size_t at = run->finished; at < run->begun; at++) {
        OutputState *state = run->states[at];
        if (end_slice(state) > position)
            continue;
        note_progress(run, state);
        TRY(output_finish(state, run->plan));
        output_release(state);
        run->states[at] = run->states[run->finished];
        run->states[run->finished++] = state;
    }
    return OK;
}

/* Reads on from the next output's first slice, until no output is open. */
static Status read_slices(Execution *run) {
    int32_t stack = run->states[run->begun]->output->stack;
    int64_t position = first_slice(run->states[run->begun]);
    do {
        TRY(begin_outputs(run, stack, position));
        TRY(finish_outputs(run, position)); /* Those that are all padding. */
        if (run->finished < run->begun)
            TRY(read_slice(run, run->plan->stacks + stack, position));
        TRY(finish_outputs(run, ++position));
    } while (run->finished < run->begun);
    return OK;
}

Result execute(const Plan *plan) {
    if (!plan_is_valid(plan))
        return (Result){.status = BAD_PLAN};
    size_t count = plan->output_count;
    SCOPED OutputState *states =
        scratch_alloc(count * (sizeof(OutputState) + sizeof(Footprint) + sizeof(OutputState *)));
    if (!states)
        return (Result){.status = NO_MEMORY};
    Footprint *footprints = (Footprint *)(states + count);
    Execution run = {.plan = plan, .states = (OutputState **)(footprints + count)};
    for (size_t at = 0; at < count; at++) {
        find_footprint(footprints + at, plan, plan->outputs + at);
        states[at] = (OutputState){.output = plan->outputs + at, .footprint = footprints + at};
        run.states[at] = states + at;
    }
    qsort(run.states, count, sizeof(OutputState *), compare_states);
    while (run.result.status == OK && run.finished < count)
        run.result.status = read_slices(&run);
    for (size_t at = run.finished; at < run.begun; at++)
        output_release(run.states[at]);
    stream_fence();
    return run.result;
}
