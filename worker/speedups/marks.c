/* Clears the ASCII texts that text/email/marks.py would. Whatever is rare, it leaves to that. */
#include "loops.h"

enum { ASCII = 128, SHORT_LINE = 100, LINE_START = 48, PREFIX_ROOM = 32 };

typedef struct {
    const char *phrases[ASCII];
    Py_ssize_t sizes[ASCII];
} Starts;

static bool is_upper(char c) { return c >= 'A' && c <= 'Z'; }
static bool is_lower(char c) { return c >= 'a' && c <= 'z'; }
static bool is_digit(char c) { return c >= '0' && c <= '9'; }
static bool is_word(char c) { return is_upper(c) || is_lower(c) || is_digit(c) || c == '_'; }
static char lower(char c) { return is_upper(c) ? c + ('a' - 'A') : c; }

static bool ends_with(const char *text, const char *end, const char *word) {
    Py_ssize_t size = strlen(word);
    return end - text >= size && !memcmp(end - size, word, size);
}

/* Within the last `span` characters. Quick for a word whose first letter is rare. */
static bool has_near_end(const char *text, const char *end, Py_ssize_t span, const char *word) {
    size_t size = strlen(word);
    const char *at = end - text > span ? end - span : text;
    for (; (at = memchr(at, word[0], end - at)); at++)
        if (!strncmp(at, word, size)) return true;
    return false;
}

static bool is_title(const char *line, const char *end) {
    bool has_letter = false, in_word = false;
    for (; line < end; line++) {
        if (in_word ? is_upper(*line) : is_lower(*line)) return false;
        in_word = is_upper(*line) || is_lower(*line);
        has_letter |= in_word;
    }
    return has_letter;
}

static bool starts_with_any(const char *line, const char *end, const Starts *starts) {
    if (end - line > LINE_START) end = line + LINE_START;
    while (line < end && *line == ' ') line++;
    if (line == end) return false;
    int first = lower(*line);
    const char *phrase = starts->phrases[first], *last = phrase + starts->sizes[first];
    for (; phrase < last; phrase += strlen(phrase) + 1) {
        const char *at = line;
        while (at < end && *phrase == lower(*at)) at++, phrase++;
        if (!*phrase) return true;
    }
    return false;
}

static bool may_be_mark(const char *line, const char *end, const Starts starts[2]) {
    if (end - line > SHORT_LINE) return starts_with_any(line, end, &starts[1]);
    if (end[-1] == ':' || end[-1] == ',' || is_title(line, end)) return true;
    for (const char *at = line; (at = memchr(at, ':', end - at)); at++)
        if (is_digit(at[1])) return true;
    return starts_with_any(line, end, &starts[0]);
}

/* The text ends in NUL, as Python's all do, and holds none if it gets past the first test. */
static bool needs_check(const char *text, Py_ssize_t size, const Starts starts[2]) {
    const char *end = text + size;
    uint8_t is_odd = !size, has_lines = 0;
    for (const char *at = text; at < end; at++) { /* with no branch, so that it is vectorised */
        uint8_t c = *at, ends_line = (c == '\n') | (c == '\r');
        is_odd |= ((c < ' ') & !ends_line) | (c == '<') | (c == '=') | (c == '+');
        has_lines |= ends_line;
    }
    if (is_odd) return true;
    for (const char *at = text; (at = memchr(at, '@', end - at));) {
        for (at++; is_word(*at) || *at == '-';) at++;
        if (*at == '.' && is_word(at[1])) return true;
    }
    for (const char *at = text; (at = memchr(at, ':', end - at)); at++)
        if (at - text < PREFIX_ROOM || at[1] == '/' || ends_with(text, at, "wrote") ||
            ends_with(text, at, "ref"))
            return true;
    if (size > 60 && (!memchr(end - 50, ' ', 50) || !memchr(text + size / 2 - 25, ' ', 50) ||
                      has_near_end(text, end, 600, "fidential") ||
                      has_near_end(text, end, 200, "gards,")))
        return true;
    if (!has_lines)
        return *text == '[' || *text == '*' || !strncmp(text, "EXT", 3) ||
               has_near_end(text, end, 44, "Sent from") ||
               has_near_end(text, end, 44, "Get Outlook");
    for (const char *line = text; line < end; line++) {
        size_t length = strcspn(line, "\r\n");
        if (length && may_be_mark(line, line + length, starts)) return true;
        line += length;
    }
    return false;
}

static bool read_starts(PyObject *tuple, Starts *starts) {
    for (int first = 0; first < ASCII; first++) {
        PyObject *item = PyTuple_GetItem(tuple, first);
        char *phrases;
        if (!item || PyBytes_AsStringAndSize(item, &phrases, &starts->sizes[first]) < 0)
            return false;
        starts->phrases[first] = phrases;
    }
    return true;
}

PyObject *places_to_check(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *texts, *of_short, *of_long;
    Starts starts[2];
    if (!PyArg_ParseTuple(arguments, "O!OO", &PyList_Type, &texts, &of_short, &of_long) ||
        !read_starts(of_short, &starts[0]) || !read_starts(of_long, &starts[1]))
        return NULL;
    PyObject *places = PyList_New(0);
    for (Py_ssize_t place = 0; places && place < PyList_Size(texts); place++) {
        PyObject *item = PyList_GetItem(texts, place);
        Py_ssize_t size;
        const char *text = PyUnicode_AsUTF8AndSize(item, &size);
        if (!text) PyErr_Clear(); /* an unpaired surrogate */
        if (!text || size != PyUnicode_GetLength(item) || needs_check(text, size, starts))
            add_place(&places, place);
    }
    return places;
}
