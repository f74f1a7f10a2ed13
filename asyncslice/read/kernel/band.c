#include "band.h"

/* A sampled value that is delivered as padding: the one meant by it, or one below the window. */
static bool find_padding(const Converter *converter, uint64_t *padding) {
    const Output *output = converter->output;
    double scaled = output->pad * output->range + output->offset;
    double candidates[] = {(scaled - output->intercept) / output->slope, INT16_MIN};
    for (size_t at = 0; at < 2; at++) {
        cast(padding, converter->from, candidates + at, F64, 1);
        if (is_like_padding(converter, padding))
            return true;
    }
    return false;
}

/* Normalising to float32 takes no longer than writing to memory, so it is done meanwhile, padding
 * and all. Any other conversion is spared the padding. */
Status band_open(Band *band, const Converter *converter, size_t width) {
    *band = (Band){.entering = *converter, .leaving = *converter, .width = width};
    if (only_normalizes(converter) && find_padding(converter, &band->padding)) {
        converter_for_cast(&band->entering, converter->from, converter->from, false);
    } else {
        band->padding = converter->padding;
        band->entering.bypass_cache = false;
        converter_for_cast(&band->leaving, converter->to, converter->to, converter->bypass_cache);
    }
    band->item_size = type_size(band->leaving.from);
    band->data = scratch_take(BAND_BYTES + width * band->item_size);
    return band->data ? OK : NO_MEMORY;
}

void band_close(Band *band) { scratch_give(band->data); }

static void write_all_but(Band *band, size_t kept) {
    size_t count = band->count - kept;
    convert(&band->leaving, band->out, band->data, count, false);
    band->out += count * type_size(band->leaving.to);
    band->count = kept;
    if (kept)
        memmove(band->data, band->data + count * band->item_size, kept * band->item_size);
}

void band_write_lines(Band *band) {
    size_t size = type_size(band->leaving.to);
    size_t beyond_line = ((uintptr_t)band->out + band->count * size) % CACHE_LINE;
    write_all_but(band, beyond_line ? beyond_line / size : 0);
}

void band_end_plane(Band *band) { write_all_but(band, 0); }
