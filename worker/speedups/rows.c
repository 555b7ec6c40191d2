/* The twin of messages/json_rows.py. */
#include <math.h>
#include <stdio.h>

#include "loops.h"

enum { MILLION = 1000000, TINY = 10, NUMBER_ROOM = 24, ESCAPE_ROOM = 6 };

typedef struct {
    char *data;
    size_t size, room;
} Row;

typedef struct {
    PyObject *column; /* a tuple; or NULL for a piece that every row has, which is then these: */
    char *data;
    Py_ssize_t size;
} Piece;

static bool reserve(Row *row, size_t more) {
    if (row->size + more < row->room) return true;
    char *data = PyMem_Realloc(row->data, row->room = 2 * (row->size + more + 1));
    if (!data) return PyErr_NoMemory(), false;
    row->data = data;
    return true;
}

static bool write_raw(Row *row, const char *data, size_t size) {
    if (!reserve(row, size)) return false;
    memcpy(row->data + row->size, data, size);
    row->size += size;
    return true;
}

static bool write_bytes(Row *row, PyObject *bytes) {
    char *data;
    Py_ssize_t size;
    return bytes && PyBytes_AsStringAndSize(bytes, &data, &size) == 0 && write_raw(row, data, size);
}

static bool write_string(Row *row, PyObject *string) {
    static const char letters[' '] = {['\b'] = 'b', 't', 'n', ['\f'] = 'f', 'r'};
    Py_ssize_t size;
    const char *text = PyUnicode_AsUTF8AndSize(string, &size);
    if (!text || !reserve(row, ESCAPE_ROOM * size + 2)) return false;
    char *out = row->data + row->size;
    *out++ = '"';
    for (const char *end = text + size; text < end; text++) {
        uint8_t c = *text;
        if (c < ' ' || c == '"' || c == '\\') *out++ = '\\';
        if (c >= ' ') *out++ = c;
        else if (letters[c]) *out++ = letters[c];
        else out += snprintf(out, ESCAPE_ROOM, "u%04x", c);
    }
    *out++ = '"';
    row->size = out - row->data;
    return true;
}

static bool write_integer(Row *row, PyObject *integer) {
    long long number = PyLong_AsLongLong(integer);
    if (number == -1 && PyErr_Occurred()) return false;
    char digits[NUMBER_ROOM], *end = digits + NUMBER_ROOM, *start = end;
    unsigned long long rest = number < 0 ? -(unsigned long long)number : (unsigned long long)number;
    do *--start = '0' + rest % 10;
    while (rest /= 10);
    if (number < 0) *--start = '-';
    return write_raw(row, start, end - start);
}

static bool write_score(Row *row, double score, PyObject *tiny) {
    double rounded = floor(score * MILLION + 0.5);
    if (!(rounded >= 0 && rounded <= MILLION))
        return PyErr_Format(PyExc_ValueError, "a score is not from 0 to 1"), false;
    unsigned millionths = rounded;
    if (millionths < TINY) return write_bytes(row, PyTuple_GetItem(tiny, millionths));
    char digits[] = "0.000000";
    size_t size = sizeof digits - 1;
    for (size_t at = size - 1; at > 1; at--, millionths /= 10) digits[at] += millionths % 10;
    digits[0] += millionths;
    while (size > 3 && digits[size - 1] == '0') size--;
    return write_raw(row, digits, size);
}

static bool write_value(Row *row, PyObject *value, PyObject *tiny) {
    if (!value) return false;
    if (PyFloat_CheckExact(value)) return write_score(row, PyFloat_AsDouble(value), tiny);
    if (PyUnicode_CheckExact(value)) return write_string(row, value);
    if (PyLong_CheckExact(value)) return write_integer(row, value);
    if (value == Py_None) return write_raw(row, "null", 4);
    if (PyUnicode_Check(value)) return write_string(row, value);
    if (PyFloat_Check(value)) return write_score(row, PyFloat_AsDouble(value), tiny);
    return write_bytes(row, value);
}

static bool read_piece(PyObject *given, Piece *piece) {
    if (PyBytes_Check(given))
        return PyBytes_AsStringAndSize(given, &piece->data, &piece->size) == 0;
    return (piece->column = PySequence_Tuple(given));
}

static PyObject *write_rows(const Piece *pieces, Py_ssize_t width, Py_ssize_t count,
                            PyObject *tiny) {
    Row row = {0};
    PyObject *rows = PyList_New(count);
    for (Py_ssize_t place = 0; rows && place < count; place++) {
        bool is_sound = true;
        row.size = 0;
        for (const Piece *piece = pieces; is_sound && piece < pieces + width; piece++)
            is_sound = piece->column ? write_value(&row, PyTuple_GetItem(piece->column, place), tiny)
                                     : write_raw(&row, piece->data, piece->size);
        PyObject *written = is_sound ? PyBytes_FromStringAndSize(row.data, row.size) : NULL;
        if (!written || PyList_SetItem(rows, place, written) < 0) Py_CLEAR(rows);
    }
    PyMem_Free(row.data);
    return rows;
}

PyObject *join_rows(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *given, *tiny;
    Py_ssize_t count;
    if (!PyArg_ParseTuple(arguments, "O!nO", &PyTuple_Type, &given, &count, &tiny)) return NULL;
    Py_ssize_t width = PyTuple_Size(given), read = 0;
    Piece *pieces = PyMem_Calloc(width + 1, sizeof(Piece));
    if (!pieces) return PyErr_NoMemory();
    while (read < width && read_piece(PyTuple_GetItem(given, read), &pieces[read])) read++;
    PyObject *rows = read == width ? write_rows(pieces, width, count, tiny) : NULL;
    while (read--) Py_XDECREF(pieces[read].column);
    PyMem_Free(pieces);
    return rows;
}
