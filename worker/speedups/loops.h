/* The extension's functions. _loops.pyi describes them. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

PyObject *places_to_check(PyObject *module, PyObject *arguments);
PyObject *places_not_plainly_english(PyObject *module, PyObject *arguments);
PyObject *join_rows(PyObject *module, PyObject *arguments);

/* On failure it drops the list, and leaves NULL in its place. */
static inline void add_place(PyObject **places, Py_ssize_t place) {
    PyObject *number = PyLong_FromSsize_t(place);
    if (!number || PyList_Append(*places, number) < 0) Py_CLEAR(*places);
    Py_XDECREF(number);
}
