/* Hands a chunk to the decoder of its codec. */
#include "chunk.h"

/* Delta writes whole strips. Where those would overlap the next tile, it gets rows of its own. */
static Status open_delta(Chunk *chunk, const uint8_t *frame, size_t size, Pixels expected) {
    const StackHeader *stack = chunk->stack;
    TRY(delta_open(&chunk->delta, frame, size, expected));
    if (tile_columns(stack) == 1 ||
        (expected.width % STRIP == 0 && stack->shape[COLUMN] % STRIP == 0))
        return OK;
    chunk->scratch =
        scratch_alloc(stack->tile_height * round_up(expected.width, STRIP) * expected.item_size);
    return chunk->scratch ? OK : NO_MEMORY;
}

Status chunk_open(Chunk *chunk, const Plan *plan, const StackHeader *stack, const uint8_t *frame,
                  size_t size, int64_t end_row) {
    *chunk = (Chunk){.stack = stack, .raw = stack->codec == RAW ? frame : NULL, .channel = -1};
    Pixels expected = tile_pixels(stack);
    if (stack->codec == RAW)
        return size == pixels_size(expected) ? OK : WRONG_SIZE;
    if (stack->codec == DELTA)
        return open_delta(chunk, frame, size, expected);
    TRY(blosc_open(&chunk->blosc, frame, size, expected, end_row * expected.width));
    size_t block_size = chunk->blosc.block_size, whole = pixels_size(expected);
    if (!(chunk->blosc.scratch = chunk->scratch = scratch_alloc(block_size ? block_size : whole)))
        return NO_MEMORY;
    if (block_size)
        return OK;
    chunk->raw = chunk->scratch;
    return plan->decompress(plan->context, frame, size, chunk->scratch, whole) ? OK : MALFORMED;
}

static Status delta_own_rows(Chunk *chunk, Region region, RowView *view, bool continues) {
    size_t item_size = chunk->delta.item_size, lead = region.column % STRIP;
    region.column -= lead;
    region.columns += lead;
    RowView own = {chunk->scratch, round_up(region.columns, STRIP) * item_size};
    *view = (RowView){own.data + lead * item_size, own.stride};
    return delta_rows(&chunk->delta, region, own, continues);
}

Status chunk_rows(Chunk *chunk, int64_t channel, Region region, RowView *view) {
    size_t item_size = type_size(chunk->stack->type), width = chunk->stack->tile_width;
    bool continues = channel == chunk->channel;
    chunk->channel = channel;
    region.row += channel * chunk->stack->tile_height;
    if (chunk->stack->codec == DELTA)
        return chunk->scratch ? delta_own_rows(chunk, region, view, continues)
                              : delta_rows(&chunk->delta, region, *view, continues);
    if (!chunk->raw)
        return blosc_rows(&chunk->blosc, region, width, view);
    size_t first = region.row * width + region.column;
    *view = (RowView){(uint8_t *)chunk->raw + first * item_size, width * item_size};
    return OK;
}
