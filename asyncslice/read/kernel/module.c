/* The Python module. It holds every buffer of a plan while the kernel runs without the GIL.
 * It uses no '#' format: built with Python 3.13's headers, those fail on older Pythons. */
#include <Python.h>

#include "codecs.h"

typedef struct {
    Py_buffer *views;
    size_t count;
} HeldBuffers;

static Py_buffer *hold(HeldBuffers *held, PyObject *object, int flags) {
    Py_buffer *view = held->views + held->count;
    if (!object || PyObject_GetBuffer(object, view, flags))
        return NULL;
    held->count++;
    return view;
}

static bool refuse(const char *problem) {
    PyErr_Format(PyExc_ValueError, "The read plan is malformed: %s.", problem);
    return false;
}

static const void *hold_table(HeldBuffers *held, PyObject *object, size_t item_size,
                              size_t *count) {
    Py_buffer *view = hold(held, object, PyBUF_SIMPLE);
    if (!view)
        return NULL;
    *count = view->len / item_size;
    if (view->len % item_size || (*count && (uintptr_t)view->buf % (item_size % 8 ? 4 : 8))) {
        refuse("a table has a wrong length or alignment");
        return NULL;
    }
    return *count ? view->buf : held->views; /* An empty buffer may have no address. */
}

static bool hold_voxels(HeldBuffers *held, PyObject *array, Stack *stack) {
    Py_buffer *view = hold(held, array, PyBUF_STRIDES);
    if (!view)
        return false;
    const StackHeader *header = &stack->header;
    bool fits = view->ndim == 4 && view->shape[0] == header->channels &&
                (size_t)view->itemsize == type_size(header->type);
    for (int axis = 0; fits && axis < 4; axis++) {
        fits = axis == 0 || view->shape[axis] == header->shape[axis - 1];
        stack->strides[axis] = view->strides[axis];
    }
    stack->data = view->buf;
    return fits || refuse("an array is not what its stack's header says");
}

static bool hold_chunks(HeldBuffers *held, PyObject *data, Stack *stack) {
    if (PyLong_Check(data)) {
        long descriptor = PyLong_AsLong(data);
        stack->descriptor = (int)descriptor;
        return (descriptor >= 0 && descriptor <= INT_MAX) || refuse("a descriptor is out of range");
    }
    Py_buffer *view = hold(held, data, PyBUF_SIMPLE);
    if (!view)
        return false;
    stack->data = view->buf;
    stack->size = view->len;
    return true;
}

/* Marking chunks needs only the header. */
static bool hold_stack(HeldBuffers *held, PyObject *tuple, Stack *stack, bool only_header) {
    const Py_buffer *table = hold(held, PyTuple_GetItem(tuple, 0), PyBUF_SIMPLE);
    PyObject *data = table ? PyTuple_GetItem(tuple, 1) : NULL;
    if (!data)
        return false;
    *stack = (Stack){.descriptor = -1};
    if ((size_t)table->len >= sizeof stack->header)
        memcpy(&stack->header, table->buf, sizeof stack->header);
    if (!stack_is_valid(&stack->header))
        return refuse("a stack has no valid header");
    if (only_header)
        return true;
    stack->chunks = (uint8_t *)table->buf + sizeof stack->header;
    if (stack->header.codec == VOXELS)
        return hold_voxels(held, data, stack);
    int64_t chunks = (table->len - sizeof stack->header) / sizeof(ChunkEntry);
    if (chunks != stack->header.shape[SLICE] * tiles_per_slice(&stack->header))
        return refuse("a stack lacks chunks");
    return hold_chunks(held, data, stack);
}

static bool hold_target(HeldBuffers *held, PyObject *object, Target *target) {
    Py_buffer *view = hold(held, object, PyBUF_WRITABLE);
    if (view)
        *target = (Target){view->buf, view->len};
    return view;
}

/* The members of a Plan of plan.py, and what else `execute` or `mark_chunks` was given. */
typedef struct {
    PyObject *stacks, *outputs, *targets, *steps, *classes, *points, *progress, *decompress;
    int bypass_cache;
    bool only_marks;
} Arguments;

static bool hold_plan(HeldBuffers *held, const Arguments *given, Plan *plan, Stack *stacks,
                      Target *targets) {
    for (size_t at = 0; at < plan->stack_count; at++)
        if (!hold_stack(held, PyList_GetItem(given->stacks, at), stacks + at, given->only_marks))
            return false;
    for (size_t at = 0; at < plan->target_count; at++)
        if (!hold_target(held, PyList_GetItem(given->targets, at), targets + at))
            return false;
    Target progress = {0};
    if (given->progress != Py_None && !hold_target(held, given->progress, &progress))
        return false;
    if (progress.data && (progress.size != sizeof(int64_t) || (uintptr_t)progress.data % 8))
        return refuse("progress is not one int64");
    plan->stacks = stacks;
    plan->targets = targets;
    plan->progress = (int64_t *)progress.data;
    return (plan->outputs =
                hold_table(held, given->outputs, sizeof(Output), &plan->output_count)) &&
           (plan->steps = hold_table(held, given->steps, sizeof(Step), &plan->step_count)) &&
           (plan->classes =
                hold_table(held, given->classes, sizeof(ClassEntry), &plan->class_count)) &&
           (plan->points = hold_table(held, given->points, sizeof(float), &plan->point_count));
}

typedef struct {
    PyObject *function;
    PyThreadState *thread;
} Callback;

/* Python gets copies: a traceback could keep a view alive longer than the memory behind it. */
static bool decompress_in_python(void *context, const uint8_t *frame, size_t size, uint8_t *out,
                                 size_t out_size) {
    Callback *callback = context;
    PyEval_RestoreThread(callback->thread);
    PyObject *copy = PyBytes_FromStringAndSize((const char *)frame, size);
    PyObject *result = copy ? PyObject_CallFunctionObjArgs(callback->function, copy, NULL) : NULL;
    Py_XDECREF(copy);
    bool done = result && PyBytes_Check(result) && (size_t)PyBytes_Size(result) == out_size;
    if (done)
        memcpy(out, PyBytes_AsString(result), out_size);
    Py_XDECREF(result);
    callback->thread = PyEval_SaveThread();
    return done;
}

static Result execute_without_gil(Plan *plan, PyObject *decompress) {
    Callback callback = {decompress, PyEval_SaveThread()};
    plan->decompress = decompress_in_python;
    plan->context = &callback;
    Result result = execute(plan);
    PyEval_RestoreThread(callback.thread);
    return result;
}

static PyObject *to_python(Result result) {
    if (result.status == BAD_PLAN)
        refuse("a size or an offset is out of range");
    if (PyErr_Occurred())
        return NULL;
    return Py_BuildValue("iiLLL", result.status, result.error_number, (long long)result.output,
                         (long long)result.position, (long long)result.bytes_read);
}

static PyObject *call_kernel(PyObject *members, Arguments given) {
    if (!PyArg_ParseTuple(members, "O!OO!OOO", &PyList_Type, &given.stacks, &given.outputs,
                          &PyList_Type, &given.targets, &given.steps, &given.classes,
                          &given.points))
        return NULL;
    Plan plan = {.stack_count = PyList_Size(given.stacks),
                 .target_count = PyList_Size(given.targets),
                 .bypass_cache = given.bypass_cache};
    size_t buffers = 2 * plan.stack_count + plan.target_count + 5;
    SCOPED Py_buffer *views = scratch_alloc(buffers * sizeof *views);
    SCOPED Stack *stacks = scratch_alloc(plan.stack_count * sizeof *stacks);
    SCOPED Target *targets = scratch_alloc(plan.target_count * sizeof *targets);
    if (!views || !stacks || !targets)
        return PyErr_NoMemory();
    HeldBuffers held = {views, 0};
    PyObject *result = NULL;
    if (hold_plan(&held, &given, &plan, stacks, targets))
        result = to_python(given.only_marks ? (Result){.status = mark_chunks(&plan)}
                                            : execute_without_gil(&plan, given.decompress));
    while (held.count)
        PyBuffer_Release(held.views + --held.count);
    return result;
}

static PyObject *execute_function(PyObject *module, PyObject *arguments) {
    (void)module;
    Arguments given = {0};
    PyObject *plan;
    if (!PyArg_ParseTuple(arguments, "OOOp", &plan, &given.progress, &given.decompress,
                          &given.bypass_cache))
        return NULL;
    return call_kernel(plan, given);
}

static PyObject *mark_chunks_function(PyObject *module, PyObject *plan) {
    (void)module;
    return call_kernel(plan, (Arguments){.progress = Py_None, .only_marks = true});
}

static PyObject *encode_frame(Codec codec, const Py_buffer *array) {
    Py_ssize_t item_size = array->itemsize, largest_item = codec == DELTA ? 2 : 8;
    Py_ssize_t width = array->ndim ? array->shape[array->ndim - 1] : 1;
    if (item_size > largest_item || item_size & (item_size - 1) || width > MAX_SIDE ||
        !array->len || array->len > INT32_MAX - BLOSC_HEADER)
        return PyErr_Format(PyExc_ValueError,
                            "Expected under 2 GB of whole rows, with items of up to %zd bytes.",
                            largest_item);
    Pixels pixels = {array->buf, item_size, width, array->len / (item_size * width)};
    SCOPED uint8_t *frame = scratch_alloc((codec == DELTA ? delta_bound : blosc_bound)(pixels));
    size_t size = 0;
    PyThreadState *thread = PyEval_SaveThread();
    Status status =
        frame ? (codec == DELTA ? delta_encode : blosc_encode)(pixels, frame, &size) : NO_MEMORY;
    PyEval_RestoreThread(thread);
    return status == OK ? PyBytes_FromStringAndSize((char *)frame, size) : PyErr_NoMemory();
}

static PyObject *encode_function(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *pixels;
    int codec;
    Py_buffer array;
    if (!PyArg_ParseTuple(arguments, "Oi", &pixels, &codec) ||
        PyObject_GetBuffer(pixels, &array, PyBUF_C_CONTIGUOUS))
        return NULL;
    PyObject *frame = encode_frame(codec, &array);
    PyBuffer_Release(&array);
    return frame;
}

static PyObject *select_function(PyObject *module, PyObject *vector) {
    (void)module;
    return PyUnicode_FromString(select_instructions(vector == Py_True));
}

static PyMethodDef FUNCTIONS[] = {
    {"execute", execute_function, METH_VARARGS, "Carry out a read plan."},
    {"mark_chunks", mark_chunks_function, METH_O, "Mark the chunks that a plan reads."},
    {"encode", encode_function, METH_VARARGS, "Make a frame of Blosc with LZ4, or of delta."},
    {"select", select_function, METH_O, "Allow or forbid vector code, and name what will run."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "asyncslice.read._kernel",
                                    .m_methods = FUNCTIONS};

PyMODINIT_FUNC PyInit__kernel(void) {
    select_instructions(true);
    return PyModule_Create(&MODULE);
}
