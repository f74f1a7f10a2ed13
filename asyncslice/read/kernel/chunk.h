/* One slice of a stack, whatever holds it, as rows in the stored type. */
#ifndef ASYNCSLICE_CHUNK_H
#define ASYNCSLICE_CHUNK_H

#include "codecs.h"

enum { CHECKSUM_SIZE = 4 };

typedef struct {
    const Stack *stack;
    int64_t position, channel;
    size_t item_size, row_size, bytes_read;
    Codec codec;
    uint8_t *bytes;
    Blosc blosc;
    Delta delta;
} Chunk;

/* Reads and checks a chunk. Rows count through all channels, and only those from `first_row` to
 * `end_row` will be asked for. It must be closed even if this fails. */
Status chunk_open(Chunk *chunk, const Plan *plan, const Stack *stack, int64_t position,
                  int64_t first_row, int64_t end_row);
/* The first step of that: fills `bytes`, at least where the wanted ones among its `rows` lie. */
Status chunk_fetch(Chunk *chunk, const ChunkEntry *entry, size_t rows, size_t first_row,
                   size_t end_row);
void chunk_begin_channel(Chunk *chunk, int64_t channel);
/* Fills `room` with a region of that channel, or points it at the region until the next call. All
 * of a channel's regions must have the same columns and be given the same room, unchanged. */
Status chunk_rows(Chunk *chunk, Region region, Room *room);
void chunk_close(Chunk *chunk);

#endif
