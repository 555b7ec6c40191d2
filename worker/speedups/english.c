/* The twin of text/language/english.py, which explains the numbers. */
#include "loops.h"

enum { ENGLISH = -1, MAX_UNKNOWN_RUN = 7, SLOT_BITS = 19, KEY_BITS = 64 };

static bool is_plain(const uint8_t *text, Py_ssize_t size, const uint8_t *letters,
                     const int8_t *kinds) {
    Py_ssize_t english = 0, unknown = 0, run = 0;
    for (const uint8_t *end = text + size; text < end; text++) {
        uint64_t key = 0;
        for (int shift = 0; letters[*text]; text++) /* the closing NUL is no letter */
            if (shift < KEY_BITS) key |= (uint64_t)letters[*text] << shift, shift += 8;
        if (!key) continue;
        if (key & 0x8080808080808080u) return false;
        int kind = kinds[key * 0x9E3779B97F4A7C15u >> (KEY_BITS - SLOT_BITS)];
        english += kind == ENGLISH;
        unknown += kind == ENGLISH ? 0 : kind;
        run = kind == ENGLISH ? 0 : run + kind;
        if (run > MAX_UNKNOWN_RUN) return false;
    }
    return 4 * english > english + unknown;
}

PyObject *places_not_plainly_english(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *texts;
    const uint8_t *letters;
    const int8_t *kinds;
    Py_ssize_t letter_count, slots;
    if (!PyArg_ParseTuple(arguments, "O!y#y#", &PyList_Type, &texts, &letters, &letter_count,
                          &kinds, &slots))
        return NULL;
    if (letter_count != 256 || letters[0] || slots != 1 << SLOT_BITS)
        return PyErr_Format(PyExc_ValueError, "the tables do not fit this build");
    PyObject *places = PyList_New(0);
    for (Py_ssize_t place = 0; places && place < PyList_Size(texts); place++) {
        Py_ssize_t size;
        const char *text = PyUnicode_AsUTF8AndSize(PyList_GetItem(texts, place), &size);
        if (!text) Py_CLEAR(places);
        else if (!is_plain((const uint8_t *)text, size, letters, kinds)) add_place(&places, place);
    }
    return places;
}
