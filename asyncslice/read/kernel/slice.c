/* Reads and checks a slice's tiles, and puts their rows side by side. */
#include "slice.h"

#include <errno.h>
#include <unistd.h>

enum { CHECKSUM_SIZE = 4 };

Status slice_open(Slice *slice, const Plan *plan, const Stack *stack, int64_t position) {
    int64_t rows = tile_rows(&stack->header), columns = tile_columns(&stack->header);
    size_t size = columns * sizeof(Chunk) + rows * columns;
    *slice = (Slice){.plan = plan,
                     .stack = stack,
                     .position = position,
                     .tile_rows = rows,
                     .tile_columns = columns,
                     .chunks = scratch_alloc(size)};
    if (!slice->chunks)
        return NO_MEMORY;
    memset(slice->chunks, 0, size);
    slice->wanted = (uint8_t *)(slice->chunks + columns);
    return OK;
}

static int64_t tile_count(const Slice *slice) { return slice->tile_rows * slice->tile_columns; }

static ChunkEntry tile_entry(const Slice *slice, int64_t tile) {
    ChunkEntry entry;
    int64_t number = slice->position * tile_count(slice) + tile;
    memcpy(&entry, slice->stack->chunks + number * sizeof entry, sizeof entry);
    return entry;
}

static Status read_file(int descriptor, uint8_t *out, size_t size, uint64_t offset) {
    while (size) {
        ssize_t count = pread(descriptor, out, size, offset);
        if (count < 0 && errno == EINTR)
            continue;
        if (count <= 0)
            return count ? READ_FAILED : WRONG_SIZE;
        out += count;
        offset += count;
        size -= count;
    }
    return OK;
}

/* Appends some of the stack's bytes to those that were read. */
static Status read_range(Slice *slice, uint64_t offset, size_t size) {
    const Stack *stack = slice->stack;
    uint8_t *out = slice->bytes + slice->bytes_read;
    slice->bytes_read += size;
    if (stack->descriptor >= 0)
        return read_file(stack->descriptor, out, size, offset);
    if (offset + size > stack->size)
        return WRONG_SIZE;
    if (size)
        memcpy(out, stack->data + offset, size);
    return OK;
}

/* No codec doubles its input, so a greater size is refused before memory is taken for it. */
static Status allocate_chunks(Slice *slice) {
    const StackHeader *stack = &slice->stack->header;
    size_t decoded_size = pixels_size(tile_pixels(stack));
    size_t total = stack->codec == DELTA ? delta_slack(stack->tile_width) : 0;
    for (int64_t tile = 0; tile < tile_count(slice); tile++) {
        if (!slice->wanted[tile])
            continue;
        ChunkEntry entry = tile_entry(slice, tile);
        if (entry.size < CHECKSUM_SIZE || entry.size > 2 * decoded_size + 4096 ||
            entry.offset > INT64_MAX / 2)
            return WRONG_SIZE;
        total += entry.size;
    }
    slice->next = slice->bytes = scratch_alloc(total);
    return slice->bytes ? OK : NO_MEMORY;
}

Status slice_fetch(Slice *slice) {
    if (slice->stack->header.codec == VOXELS)
        return OK;
    TRY(allocate_chunks(slice));
    uint64_t offset = 0, size = 0;
    for (int64_t tile = 0; tile < tile_count(slice); tile++) {
        if (!slice->wanted[tile])
            continue;
        ChunkEntry entry = tile_entry(slice, tile);
        if (entry.offset != offset + size) {
            TRY(read_range(slice, offset, size));
            offset = entry.offset;
            size = 0;
        }
        size += entry.size;
    }
    return read_range(slice, offset, size);
}

static Status check_frame(const uint8_t *frame, size_t size, uint64_t expected) {
    uint32_t computed = crc32c(frame, size);
    if (computed != load_u32(frame + size))
        return WRONG_CHECKSUM;
    return computed == expected ? OK : WRONG_CHUNK;
}

static bool is_wanted(const Slice *slice, int64_t column) {
    return slice->wanted[slice->tile_row * slice->tile_columns + column];
}

Status slice_open_tile_row(Slice *slice, int64_t tile_row, int64_t end_row) {
    if (slice->stack->header.codec == VOXELS)
        return OK;
    slice->tile_row = tile_row;
    for (int64_t column = 0; column < slice->tile_columns; column++) {
        if (!is_wanted(slice, column))
            continue;
        ChunkEntry entry = tile_entry(slice, tile_row * slice->tile_columns + column);
        size_t size = entry.size - CHECKSUM_SIZE;
        TRY(check_frame(slice->next, size, entry.checksum));
        scratch_free(slice->chunks[column].scratch); /* That of the tile above. */
        TRY(chunk_open(slice->chunks + column, slice->plan, &slice->stack->header, slice->next,
                       size, end_row));
        slice->next += entry.size;
    }
    return OK;
}

INLINE void gather(uint8_t *out, const uint8_t *in, ptrdiff_t stride, ptrdiff_t count,
                   size_t item_size) {
    if (stride == (ptrdiff_t)item_size)
        memcpy(out, in, count * item_size);
    else
        for (ptrdiff_t item = 0; item < count; item++)
            memcpy(out + item * item_size, in + item * stride, item_size);
}

static void array_rows(const Slice *slice, int64_t channel, Region region, RowView view) {
    const Stack *stack = slice->stack;
    const ptrdiff_t *strides = stack->strides;
    const uint8_t *in = stack->data + channel * strides[0] + slice->position * strides[1] +
                        region.row * strides[2] + region.column * strides[3];
    for (int64_t row = 0; row < region.rows; row++)
        FOR_SIZE(type_size(stack->header.type), gather, view.data + row * view.stride,
                 in + row * strides[2], strides[3], region.columns);
}

/* The rows of a tile are so short that calling memcpy would take longer than copying them. */
static VECTORISED(void, copy_rows, (RowView to, RowView from, int64_t rows, size_t row_size),
                  (to, from, rows, row_size)) {
    for (int64_t row = 0; row < rows; row++, to.data += to.stride, from.data += from.stride) {
        if (row_size < sizeof(Bytes32)) {
            memcpy(to.data, from.data, row_size);
            continue;
        }
        size_t last = row_size - sizeof(Bytes32); /* It may overlap the one before. */
        for (size_t at = 0; at < last; at += sizeof(Bytes32))
            *(Bytes32 *)(to.data + at) = *(const Bytes32 *)(from.data + at);
        *(Bytes32 *)(to.data + last) = *(const Bytes32 *)(from.data + last);
    }
}

Status slice_rows(Slice *slice, int64_t channel, Region region, RowView *view) {
    const StackHeader *stack = &slice->stack->header;
    if (stack->codec == VOXELS) {
        array_rows(slice, channel, region, *view);
        return OK;
    }
    int64_t width = stack->tile_width, end = region.column + region.columns;
    size_t item_size = type_size(stack->type);
    Region part = {.row = region.row - slice->tile_row * stack->tile_height, .rows = region.rows};
    for (int64_t column = region.column / width; column * width < end; column++) {
        if (!is_wanted(slice, column))
            continue;
        int64_t left = max64(region.column, column * width);
        part.column = left - column * width;
        part.columns = min64(end, (column + 1) * width) - left;
        uint8_t *out = view->data + (left - region.column) * item_size;
        RowView rows = {out, view->stride};
        TRY(chunk_rows(slice->chunks + column, channel, part, &rows));
        if (part.columns == region.columns)
            *view = rows;
        else if (rows.data != out)
            copy_rows((RowView){out, view->stride}, rows, part.rows, part.columns * item_size);
    }
    return OK;
}

void slice_close(Slice *slice) {
    for (int64_t column = 0; slice->chunks && column < slice->tile_columns; column++)
        scratch_free(slice->chunks[column].scratch);
    scratch_free(slice->bytes);
    scratch_free(slice->chunks);
}
