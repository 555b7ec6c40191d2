/* The boundary with Python. Every size and index is checked here, and trusted past here. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

#define CAPSULE_NAME "worker.engines.int8._native.Encoder"

typedef struct {
    Encoder encoder;
    Py_buffer words, positions, rotations; /* borrowed for as long as the encoder lives */
} Packed;

/* Sets a ValueError, and returns false. */
static inline bool refuse(const char *name, const char *problem) {
    PyErr_Format(PyExc_ValueError, "%s %s", name, problem);
    return false;
}

#define ANY_COUNT (-1)

/* Borrows a contiguous array of `count` items of a `struct` format: "f", "i" or "B".
 * The caller zeroes `view` before and releases it after, whatever the outcome. */
static inline bool borrow(PyObject *array, const char *name, const char *format, Py_ssize_t count,
                          int flags, Py_buffer *view) {
    if (PyObject_GetBuffer(array, view, flags | PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0)
        return false;
    if (strcmp(view->format, format) != 0) return refuse(name, "has the wrong type of item");
    if (count != ANY_COUNT && view->len / view->itemsize != count)
        return refuse(name, "has the wrong size");
    return true;
}

/* build.c */
PyObject *build_encoder(PyObject *arguments);
