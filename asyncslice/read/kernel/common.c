/* Scratch memory, and the choice of instructions. */
#include "common.h"

#include <pthread.h>
#include <stdlib.h>

bool use_vectors;

const char *select_instructions(bool vector) {
#ifdef VECTOR_NAME
    use_vectors = vector && has_vectors();
    return use_vectors ? VECTOR_NAME : "portable";
#else
    (void)vector;
    return "portable";
#endif
}

enum { POOL_BLOCKS = 32, POOL_BYTES = 32 << 20 };

/* A block's capacity stands in the cache line before it. */
typedef struct {
    uint8_t *blocks[POOL_BLOCKS];
    size_t count, bytes;
} Pool;

static pthread_key_t pool_key;
static bool has_pool_key;

static size_t capacity(const uint8_t *block) { return load_u64(block - CACHE_LINE); }

static uint8_t *pool_remove(Pool *pool, size_t index) {
    uint8_t *block = pool->blocks[index];
    pool->count--;
    memmove(pool->blocks + index, pool->blocks + index + 1, (pool->count - index) * sizeof block);
    pool->bytes -= capacity(block);
    return block;
}

static void pool_free(void *memory) {
    Pool *pool = memory;
    while (pool->count)
        free(pool_remove(pool, 0) - CACHE_LINE);
    free(pool);
}

/* A sanitizer must see each allocation at its true size, and so gets no pool. */
__attribute__((constructor)) static void make_pool_key(void) {
    has_pool_key = !pthread_key_create(&pool_key, pool_free);
#ifdef EXACT_SCRATCH
    has_pool_key = false;
#endif
}

/* NULL where there is none. */
static Pool *thread_pool(void) {
    if (!has_pool_key)
        return NULL;
    Pool *pool = pthread_getspecific(pool_key);
    if (!pool && (pool = calloc(1, sizeof *pool)) && pthread_setspecific(pool_key, pool)) {
        free(pool);
        return NULL;
    }
    return pool;
}

void *scratch_alloc(size_t size) {
    Pool *pool = thread_pool();
    uint64_t needed = size + SLACK;
    /* The block that was given back last is the likeliest to be in cache. */
    for (size_t index = pool ? pool->count : 0; index--;) {
        size_t found = capacity(pool->blocks[index]);
        if (found >= needed && found / 4 <= needed + 1024)
            return pool_remove(pool, index);
    }
    if (pool)
        needed += needed / 4;
    void *memory;
    if (posix_memalign(&memory, CACHE_LINE, CACHE_LINE + needed))
        return NULL;
    memcpy(memory, &needed, sizeof needed);
    return (uint8_t *)memory + CACHE_LINE;
}

void scratch_free(void *memory) {
    uint8_t *block = memory;
    if (!block)
        return;
    Pool *pool = thread_pool();
    if (!pool || capacity(block) > POOL_BYTES) {
        free(block - CACHE_LINE);
        return;
    }
    while (pool->count == POOL_BLOCKS || pool->bytes + capacity(block) > POOL_BYTES)
        free(pool_remove(pool, 0) - CACHE_LINE);
    pool->blocks[pool->count++] = block;
    pool->bytes += capacity(block);
}
