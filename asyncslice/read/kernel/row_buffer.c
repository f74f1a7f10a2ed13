#include "row_buffer.h"

/* A sampled value that is delivered as padding: the one meant by it, or one below the window. */
static bool find_padding(const Converter *converter, uint64_t *padding) {
    const Output *output = converter->output;
    double scaled = output->pad * output->range + output->offset;
    double candidates[] = {(scaled - output->intercept) / output->slope, INT16_MIN};
    for (size_t at = 0; at < 2; at++) {
        cast(padding, converter->from, candidates + at, F64, 1);
        if (converts_to_padding(converter, padding))
            return true;
    }
    return false;
}

/* Normalising to float32 takes no longer than writing to memory, so it is done meanwhile, padding
 * and all. Any other conversion is spared the padding. */
void buffer_init(RowBuffer *buffer, const Converter *converter, size_t width, uint8_t *memory) {
    *buffer = (RowBuffer){.entering = *converter, .leaving = *converter, .width = width};
    if (only_normalizes(converter) && find_padding(converter, &buffer->padding)) {
        converter_for_cast(&buffer->entering, converter->from, converter->from, false);
    } else {
        buffer->padding = converter->padding;
        buffer->entering.bypass_cache = false;
        converter_for_cast(&buffer->leaving, converter->to, converter->to, converter->bypass_cache);
    }
    buffer->item_size = type_size(buffer->leaving.from);
    buffer->data = memory;
}

void buffer_write(RowBuffer *buffer, bool all) {
    size_t size = type_size(buffer->leaving.to);
    size_t beyond_line = ((uintptr_t)buffer->out + buffer->count * size) % CACHE_LINE;
    size_t kept = all || !beyond_line ? 0 : beyond_line / size, count = buffer->count - kept;
    convert(&buffer->leaving, buffer->out, buffer->data, count);
    buffer->out += count * size;
    buffer->count = kept;
    if (kept)
        memmove(buffer->data, buffer->data + count * buffer->item_size, kept * buffer->item_size);
}
