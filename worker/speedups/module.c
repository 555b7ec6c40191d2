#include "loops.h"

static PyMethodDef functions[] = {
    {"places_to_check", places_to_check, METH_VARARGS, NULL},
    {"places_not_plainly_english", places_not_plainly_english, METH_VARARGS, NULL},
    {"join_rows", join_rows, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_loops", .m_size = 0, .m_methods = functions};

PyMODINIT_FUNC PyInit__loops(void) { return PyModuleDef_Init(&definition); }
