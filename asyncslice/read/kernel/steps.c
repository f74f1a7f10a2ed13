/* Finds the intensity steps of a plan, and runs them in turn. */
#include "codecs.h"
#include "intensity.h"

StepEntry *registered_steps;

void register_step(StepEntry *entry) {
    StepEntry **link = &registered_steps;
    while (*link && strcmp((*link)->name, entry->name) < 0)
        link = &(*link)->next;
    entry->next = *link;
    *link = entry;
}

uint32_t step_kind(const StepEntry *entry) {
    return crc32c((const uint8_t *)entry->name, strlen(entry->name));
}

StepFunction find_step(uint32_t kind) {
    for (const StepEntry *entry = registered_steps; entry; entry = entry->next)
        if (step_kind(entry) == kind)
            return entry->apply;
    return NULL;
}

VECTORISED(Status, apply_steps, (Image * image, const Step *steps, int32_t count, bool keeps_zeros),
           (image, steps, count, keeps_zeros)) {
    size_t marked = keeps_zeros ? image->count : 0;
    SCOPED uint8_t *zeros = scratch_alloc(marked);
    if (!zeros)
        return NO_MEMORY;
    float *voxels = image->voxels;
    for (size_t at = 0; at < marked; at++)
        zeros[at] = voxels[at] == 0;
    for (const Step *step = steps; step < steps + count; step++)
        if (step->kind != SKIP)
            TRY(find_step(step->kind)(image, step));
    voxels = image->voxels;
    for (size_t at = 0; at < marked; at++)
        voxels[at] = select_float(zeros[at], 0, voxels[at]);
    return OK;
}
