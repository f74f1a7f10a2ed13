/* Sweeps through each stack's slices in order. A chunk is read once, and its rows go to every
 * output that touches it, so memory follows the outputs and not the stack. */
#include <errno.h>
#include <stdlib.h>

#include "chunk.h"
#include "output.h"

/* So few bytes are decoded at once that they reach the next stage in the first-level cache. */
enum { BYTES_AT_ONCE = 8192 };

typedef struct {
    const Plan *plan;
    /* Those before `finished` are done, and those from `begun` on have not been reached. */
    Draft **drafts;
    size_t finished, begun;
    Outcome outcome;
} Sweep;

static int64_t first_slice(const Draft *draft) { return draft->footprint.first[SLICE]; }

static int64_t end_of(const Draft *draft, Axis axis) {
    return draft->footprint.first[axis] + draft->footprint.count[axis];
}

static int compare_drafts(const void *left, const void *right) {
    const Draft *a = *(Draft *const *)left, *b = *(Draft *const *)right;
    if (a->output->stack != b->output->stack)
        return a->output->stack < b->output->stack ? -1 : 1;
    if (first_slice(a) != first_slice(b))
        return first_slice(a) < first_slice(b) ? -1 : 1;
    return (a > b) - (a < b);
}

/* If the process dies or stalls here, its parent can tell on which sample. */
static void note_progress(Sweep *sweep, const Draft *draft) {
    sweep->outcome.output = draft->output - sweep->plan->outputs;
    if (sweep->plan->progress)
        *sweep->plan->progress = draft->output->sample;
}

/* The least channel above `previous` that open drafts want, or MAX_SIDE. */
static int64_t next_channel(const Sweep *sweep, int64_t previous) {
    int64_t channel = MAX_SIDE;
    for (size_t at = sweep->finished; at < sweep->begun; at++)
        if (sweep->drafts[at]->output->channel > previous)
            channel = least(channel, sweep->drafts[at]->output->channel);
    return channel;
}

/* What open drafts want of a channel. `sole` becomes the draft, or NULL if there are several. */
static Region wanted_region(const Sweep *sweep, int64_t channel, int64_t width, Draft **sole) {
    int64_t top = MAX_SIDE, bottom = 0, left = MAX_SIDE, right = 0;
    for (size_t at = sweep->finished; at < sweep->begun; at++) {
        Draft *draft = sweep->drafts[at];
        if (draft->output->channel != channel)
            continue;
        *sole = bottom ? NULL : draft;
        top = least(top, draft->footprint.first[ROW]);
        bottom = greatest(bottom, end_of(draft, ROW));
        left = least(left, draft->footprint.first[COLUMN]);
        right = greatest(right, end_of(draft, COLUMN));
    }
    left -= left % STRIP;
    return (Region){top, bottom - top, left, least(round_up(right, STRIP), width) - left};
}

static Status share_region(Sweep *sweep, Chunk *chunk, Region region, Room room) {
    TRY(chunk_rows(chunk, region, &room));
    for (size_t at = sweep->finished; at < sweep->begun; at++)
        if (sweep->drafts[at]->output->channel == chunk->channel)
            draft_take(sweep->drafts[at], sweep->plan, chunk->position, region, room);
    return OK;
}

static Status share_in_parts(Sweep *sweep, Chunk *chunk, Region region) {
    size_t stride = region.columns * chunk->item_size, end = region.row + region.rows;
    size_t at_once = greatest(BYTES_AT_ONCE / stride, 1);
    Room room = {scratch_take(at_once * stride), stride};
    Status status = room.data ? OK : NO_MEMORY;
    for (; status == OK && region.row < end; region.row += at_once) {
        region.rows = least(at_once, end - region.row);
        status = share_region(sweep, chunk, region, room);
    }
    scratch_give(room.data);
    return status;
}

/* Rows that only one box wants are decoded straight into it. */
static Status share_rows(Sweep *sweep, Chunk *chunk) {
    const StackHeader *stack = &chunk->stack->header;
    for (int64_t channel = -1; (channel = next_channel(sweep, channel)) < MAX_SIDE;) {
        chunk_begin_channel(chunk, channel);
        Draft *sole = NULL;
        Region region = wanted_region(sweep, channel, stack->shape[COLUMN], &sole);
        if (sole && sole->box.data && sole->box.type == (Type)stack->type)
            TRY(share_region(sweep, chunk, region, box_room(sole, chunk->position)));
        else
            TRY(share_in_parts(sweep, chunk, region));
    }
    return OK;
}

static Status read_slice(Sweep *sweep, const Stack *stack, int64_t position) {
    int64_t first_row = INT64_MAX, end_row = 0;
    for (size_t at = sweep->finished; at < sweep->begun; at++) {
        const Draft *draft = sweep->drafts[at];
        int64_t above = (int64_t)draft->output->channel * stack->header.shape[ROW];
        first_row = least(first_row, above + draft->footprint.first[ROW]);
        end_row = greatest(end_row, above + end_of(draft, ROW));
    }
    note_progress(sweep, sweep->drafts[sweep->finished]);
    Chunk chunk;
    Status status = chunk_open(&chunk, sweep->plan, stack, position, first_row, end_row);
    sweep->outcome.error_number = errno;
    sweep->outcome.position = position;
    sweep->outcome.bytes_read += chunk.bytes_read;
    if (status == OK)
        status = share_rows(sweep, &chunk);
    chunk_close(&chunk);
    return status;
}

static Status begin_drafts(Sweep *sweep, int32_t stack, int64_t position) {
    while (sweep->begun < sweep->plan->output_count) {
        Draft *draft = sweep->drafts[sweep->begun];
        if (draft->output->stack != stack || first_slice(draft) > position)
            break;
        sweep->begun++;
        note_progress(sweep, draft);
        TRY(draft_begin(draft, sweep->plan));
    }
    return OK;
}

/* Finishes the open drafts that need no slice from `position` on. */
static Status finish_drafts(Sweep *sweep, int64_t position) {
    for (size_t at = sweep->finished; at < sweep->begun; at++) {
        Draft *draft = sweep->drafts[at];
        if (end_of(draft, SLICE) > position)
            continue;
        note_progress(sweep, draft);
        TRY(draft_finish(draft, sweep->plan));
        draft_release(draft);
        sweep->drafts[at] = sweep->drafts[sweep->finished];
        sweep->drafts[sweep->finished++] = draft;
    }
    return OK;
}

/* Reads on from the next draft's first slice, until no draft is open. */
static Status read_run(Sweep *sweep) {
    int32_t stack = sweep->drafts[sweep->begun]->output->stack;
    int64_t position = first_slice(sweep->drafts[sweep->begun]);
    do {
        TRY(begin_drafts(sweep, stack, position));
        TRY(finish_drafts(sweep, position)); /* Those that are all padding. */
        if (sweep->finished < sweep->begun)
            TRY(read_slice(sweep, sweep->plan->stacks + stack, position));
        TRY(finish_drafts(sweep, ++position));
    } while (sweep->finished < sweep->begun);
    return OK;
}

Outcome execute(const Plan *plan) {
    if (!plan_is_sound(plan))
        return (Outcome){.status = BAD_PLAN};
    size_t count = plan->output_count;
    Draft *drafts = scratch_take(count * (sizeof(Draft) + sizeof(Draft *)));
    if (!drafts)
        return (Outcome){.status = NO_MEMORY};
    Sweep sweep = {.plan = plan, .drafts = (Draft **)(drafts + count)};
    for (size_t at = 0; at < count; at++) {
        const Output *output = plan->outputs + at;
        drafts[at] = (Draft){.output = output, .footprint = find_footprint(plan, output)};
        sweep.drafts[at] = drafts + at;
    }
    qsort(sweep.drafts, count, sizeof(Draft *), compare_drafts);
    while (sweep.outcome.status == OK && sweep.finished < count)
        sweep.outcome.status = read_run(&sweep);
    for (size_t at = sweep.finished; at < sweep.begun; at++)
        draft_release(sweep.drafts[at]);
    scratch_give(drafts);
    stream_fence();
    return sweep.outcome;
}
