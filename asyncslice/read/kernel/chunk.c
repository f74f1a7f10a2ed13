#include "chunk.h"

/* From here on the chunk is as if it had been stored without compression. */
static Status decompress_elsewhere(Chunk *chunk, const Plan *plan, size_t size,
                                   size_t decoded_size) {
    uint8_t *decoded = scratch_take(decoded_size);
    if (!decoded)
        return NO_MEMORY;
    bool done = plan->decompress(plan->context, chunk->bytes, size, decoded, decoded_size);
    scratch_give(chunk->bytes);
    chunk->bytes = decoded;
    chunk->codec = RAW;
    return done ? OK : MALFORMED;
}

Status chunk_open(Chunk *chunk, const Plan *plan, const Stack *stack, int64_t position,
                  int64_t first_row, int64_t end_row) {
    const StackHeader *header = &stack->header;
    size_t width = header->shape[COLUMN], rows = (size_t)header->channels * header->shape[ROW];
    *chunk = (Chunk){.stack = stack, .position = position, .codec = header->codec};
    chunk->item_size = type_size(header->type);
    chunk->row_size = width * chunk->item_size;
    if (chunk->codec == VOXELS)
        return OK;

    ChunkEntry entry;
    memcpy(&entry, stack->chunks + position * sizeof entry, sizeof entry);
    size_t size = entry.size - CHECKSUM_SIZE, decoded_size = rows * chunk->row_size;
    TRY(chunk_fetch(chunk, &entry, rows, first_row, end_row));
    if (chunk->codec == RAW)
        return size == decoded_size ? OK : WRONG_SIZE;
    if (chunk->codec == DELTA)
        return delta_open(&chunk->delta, chunk->bytes, size, chunk->item_size, width, rows);
    if (!blosc_fits(chunk->bytes, size, decoded_size))
        return WRONG_SIZE;
    if (!blosc_is_known(chunk->bytes, chunk->item_size))
        return decompress_elsewhere(chunk, plan, size, decoded_size);
    return blosc_open(&chunk->blosc, chunk->bytes, chunk->item_size, end_row * width);
}

INLINE void gather(uint8_t *out, const uint8_t *in, ptrdiff_t stride, ptrdiff_t count,
                   size_t item_size) {
    for (ptrdiff_t item = 0; item < count; item++)
        memcpy(out + item * item_size, in + item * stride, item_size);
}

static void gather_row(uint8_t *out, const uint8_t *in, ptrdiff_t stride, ptrdiff_t count,
                       size_t item_size) {
    if (stride == (ptrdiff_t)item_size)
        memcpy(out, in, count * item_size);
    else if (item_size == 1)
        gather(out, in, stride, count, 1);
    else if (item_size == 2)
        gather(out, in, stride, count, 2);
    else if (item_size == 4)
        gather(out, in, stride, count, 4);
    else
        gather(out, in, stride, count, 8);
}

static void array_rows(const Chunk *chunk, Region region, Room room) {
    const ptrdiff_t *strides = chunk->stack->strides;
    const uint8_t *in = chunk->stack->data + chunk->channel * strides[0] +
                        chunk->position * strides[1] + (ptrdiff_t)region.row * strides[2] +
                        (ptrdiff_t)region.column * strides[3];
    for (ptrdiff_t row = 0; row < (ptrdiff_t)region.rows; row++)
        gather_row(room.data + row * room.stride, in + row * strides[2], strides[3], region.columns,
                   chunk->item_size);
}

void chunk_begin_channel(Chunk *chunk, int64_t channel) {
    chunk->channel = channel;
    delta_forget_rows(&chunk->delta);
}

Status chunk_rows(Chunk *chunk, Region region, Room *room) {
    const int32_t *shape = chunk->stack->header.shape;
    if (chunk->codec == VOXELS) {
        array_rows(chunk, region, *room);
        return OK;
    }
    region.row += chunk->channel * shape[ROW];
    if (chunk->codec == DELTA)
        return delta_rows(&chunk->delta, region, *room);
    if (chunk->codec == BLOSC)
        return blosc_rows(&chunk->blosc, region, shape[COLUMN], room);
    size_t first = region.row * shape[COLUMN] + region.column;
    *room = (Room){chunk->bytes + first * chunk->item_size, chunk->row_size};
    return OK;
}

void chunk_close(Chunk *chunk) {
    blosc_close(&chunk->blosc);
    scratch_give(chunk->bytes);
}
