/* One source for AVX2 and NEON. Vector code is written with the compiler's own vector types and
 * operators, and with the few functions that avx2.h and neon.h both define. Portable code takes its
 * place on other processors. No build contracts or reorders floating-point operations, so all three
 * give the same bits. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The kernel is for little-endian processors. Others use the NumPy reference."
#endif

#define INLINE static inline __attribute__((always_inline))

#define DEFINE_LOAD(name, T)                                                                       \
    INLINE T name(const void *from) {                                                              \
        T value;                                                                                   \
        memcpy(&value, from, sizeof value);                                                        \
        return value;                                                                              \
    }
DEFINE_LOAD(load_u16, uint16_t)
DEFINE_LOAD(load_u32, uint32_t)
DEFINE_LOAD(load_u64, uint64_t)
DEFINE_LOAD(load_f32, float)
DEFINE_LOAD(load_f64, double)

#ifdef __x86_64__
enum { VECTOR_SIZE = 32, LANES = 8 };
#else
enum { VECTOR_SIZE = 16, LANES = 4 };
#endif

/* These may lie at any address. */
#define OF_SIZE(size) __attribute__((vector_size(size), aligned(1)))
typedef uint8_t Bytes OF_SIZE(VECTOR_SIZE), Bytes16 OF_SIZE(16), Bytes32 OF_SIZE(32);
typedef uint16_t Words OF_SIZE(VECTOR_SIZE);
typedef int32_t Integers OF_SIZE(VECTOR_SIZE);
typedef uint32_t Unsigneds OF_SIZE(VECTOR_SIZE);
typedef float Floats OF_SIZE(VECTOR_SIZE);

#if defined(__x86_64__)
#include "avx2.h"
#elif defined(__aarch64__)
#include "neon.h"
#endif

/* A VECTOR function may run only if `use_vectors`. CHOOSE calls name_vector or name_portable. */
#ifdef VECTOR_NAME
#define CHOOSE(name, ...) (use_vectors ? name##_vector(__VA_ARGS__) : name##_portable(__VA_ARGS__))
#else
#define VECTOR __attribute__((unused))
#define CHOOSE(name, ...) ((void)use_vectors, name##_portable(__VA_ARGS__))
#endif

extern bool use_vectors;

/* Turns vector code on, if the processor has it, or off, and names what will run. */
const char *select_instructions(bool vector);

/* Begins the definition of a function that is compiled once as vector and once as portable code.
 * In its body `use_vectors` is a constant, so that choosing costs nothing there. */
#define VECTORISED(Result, name, parameters, arguments)                                            \
    Result name parameters;                                                                        \
    INLINE Result name##_body(bool, UNWRAP parameters);                                            \
    VECTOR static Result name##_vector parameters { return name##_body(true, UNWRAP arguments); }  \
    static Result name##_portable parameters { return name##_body(false, UNWRAP arguments); }      \
    Result name parameters { return CHOOSE(name, UNWRAP arguments); }                              \
    INLINE Result name##_body(__attribute__((unused)) bool use_vectors, UNWRAP parameters)
#define UNWRAP(...) __VA_ARGS__

/* Calls an inline function with an item's size as its last argument, compiled for each size. */
#define FOR_SIZE(size, function, ...)                                                              \
    ((size) == 1   ? function(__VA_ARGS__, 1)                                                      \
     : (size) == 2 ? function(__VA_ARGS__, 2)                                                      \
     : (size) == 4 ? function(__VA_ARGS__, 4)                                                      \
                   : function(__VA_ARGS__, 8))
