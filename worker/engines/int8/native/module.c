/* The extension's functions. _native.pyi describes them. */
#include "boundary.h"

static Kernel kernels[MAX_KERNELS];
static int kernel_count;

static PyObject *list_kernels(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    PyObject *names = PyTuple_New(kernel_count);
    for (int i = 0; names && i < kernel_count; i++) {
        PyObject *name = PyUnicode_FromString(kernels[i].name);
        if (!name || PyTuple_SetItem(names, i, name) < 0) Py_CLEAR(names);
    }
    return names;
}

static PyObject *build(PyObject *Py_UNUSED(module), PyObject *arguments) {
    if (kernel_count > 0) return build_encoder(arguments);
    refuse("this CPU", "runs none of the kernels");
    return NULL;
}

static PyObject *scratch_bytes(PyObject *Py_UNUSED(module), PyObject *capsule) {
    Packed *packed = PyCapsule_GetPointer(capsule, CAPSULE_NAME);
    Scratch unused;
    return packed ? PyLong_FromSize_t(lay_out_scratch(&packed->encoder, NULL, &unused)) : NULL;
}

static bool find_kernel(const char *name, Encode **encode) {
    for (int i = 0; i < kernel_count; i++) {
        *encode = kernels[i].encode;
        if (strcmp(name, kernels[i].name) == 0) return true;
    }
    return refuse(name, "is not a kernel that this CPU runs");
}

static bool check_tickets(const Encoder *encoder, const Py_buffer *ids, const Py_buffer *counts) {
    const int32_t *token_ids = ids->buf, *lengths = counts->buf;
    Py_ssize_t tickets = counts->len / counts->itemsize, tokens = 0;
    if (tickets > INT_MAX) return refuse("the batch", "is too large");
    for (Py_ssize_t i = 0; i < tickets; i++) {
        if (lengths[i] < 1 || lengths[i] > encoder->window) {
            return refuse("a ticket", "is empty or longer than the model's window");
        }
        tokens += lengths[i];
    }
    if (tokens != ids->len / ids->itemsize)
        return refuse("the lengths", "don't add up to the tokens");
    for (Py_ssize_t i = 0; i < tokens; i++) {
        if (token_ids[i] < 0 || token_ids[i] >= encoder->vocabulary) {
            return refuse("a token ID", "is outside the vocabulary");
        }
    }
    return true;
}

enum { IDS, LENGTHS, POOLED, SCRATCH, MOMENTS, ARRAYS };

static bool borrow_arrays(const Encoder *encoder, PyObject **arrays, Py_buffer *views) {
    Scratch unused;
    Py_ssize_t bytes = lay_out_scratch(encoder, NULL, &unused);
    Py_ssize_t moments = (Py_ssize_t)encoder->depth * LINEARS * 3 * encoder->inner;
    return borrow(arrays[IDS], "token_ids", "i", ANY_COUNT, 0, &views[IDS]) &&
           borrow(arrays[LENGTHS], "lengths", "i", ANY_COUNT, 0, &views[LENGTHS]) &&
           check_tickets(encoder, &views[IDS], &views[LENGTHS]) &&
           borrow(arrays[POOLED], "pooled", "f", views[LENGTHS].len / 4 * encoder->hidden,
                  PyBUF_WRITABLE, &views[POOLED]) &&
           borrow(arrays[SCRATCH], "scratch", "B", bytes, PyBUF_WRITABLE, &views[SCRATCH]) &&
           (arrays[MOMENTS] == Py_None ||
            borrow(arrays[MOMENTS], "moments", "f", moments, PyBUF_WRITABLE, &views[MOMENTS]));
}

static PyObject *encode(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule, *arrays[ARRAYS];
    const char *name;
    if (!PyArg_ParseTuple(arguments, "OsOOOOO", &capsule, &name, &arrays[IDS], &arrays[LENGTHS],
                          &arrays[POOLED], &arrays[SCRATCH], &arrays[MOMENTS])) {
        return NULL;
    }
    Packed *packed = PyCapsule_GetPointer(capsule, CAPSULE_NAME);
    Encode *kernel = NULL;
    Py_buffer views[ARRAYS] = {0};
    bool ok =
        packed && find_kernel(name, &kernel) && borrow_arrays(&packed->encoder, arrays, views);
    if (ok) {
        Job job = {views[IDS].buf, views[LENGTHS].buf, (int)(views[LENGTHS].len / 4),
                   views[POOLED].buf, views[MOMENTS].buf};
        Scratch scratch;
        lay_out_scratch(&packed->encoder, views[SCRATCH].buf, &scratch);
        PyThreadState *thread = PyEval_SaveThread();
        kernel(&packed->encoder, &job, &scratch);
        PyEval_RestoreThread(thread);
    }
    for (int i = 0; i < ARRAYS; i++) PyBuffer_Release(&views[i]);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef functions[] = {
    {"kernels", list_kernels, METH_NOARGS, NULL},
    {"build", build, METH_VARARGS, NULL},
    {"scratch_bytes", scratch_bytes, METH_O, NULL},
    {"encode", encode, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native",
                                 .m_methods = functions};

__attribute__((visibility("default"))) PyObject *PyInit__native(void) {
    kernel_count = find_kernels(kernels);
    return PyModuleDef_Init(&definition);
}
