/* From Python's arrays to a packed encoder. */
#include "boundary.h"

/* Under these, no index within a row, a panel or a head passes 31 bits, and no sum overflows. */
enum { MAX_WIDTH = 16384, MAX_WINDOW = 16384, MAX_DEPTH = 1024 };

static bool out_of_memory(void) {
    PyErr_NoMemory();
    return false;
}

static bool copy_floats(PyObject *array, const char *name, int count, float *to) {
    Py_buffer view = {0};
    bool ok = borrow(array, name, "f", count, 0, &view);
    if (ok) memcpy(to, view.buf, view.len);
    PyBuffer_Release(&view);
    return ok;
}

static bool is_tuple(PyObject *object, const char *name) {
    return PyTuple_Check(object) || refuse(name, "must be a tuple");
}

static bool read_norm(PyObject *parts, int width, Norm *norm) {
    PyObject *weight, *bias;
    if (!is_tuple(parts, "a norm")) return false;
    if (!PyArg_ParseTuple(parts, "OOf", &weight, &bias, &norm->epsilon)) return false;
    norm->weight = allocate(width * sizeof(float));
    norm->bias = allocate(width * sizeof(float));
    if (!norm->weight || !norm->bias) return out_of_memory();
    return copy_floats(weight, "a norm's weight", width, norm->weight) &&
           copy_floats(bias, "a norm's bias", width, norm->bias);
}

static bool pack(Linear *linear, const float *weight, const float *means) {
    float *row = allocate(linear->inputs * sizeof(float));
    if (!row) return out_of_memory();
    PyThreadState *thread = PyEval_SaveThread();
    bool finite = means ? pack_narrow(linear, weight, means, row) : pack_wide(linear, weight, row);
    PyEval_RestoreThread(thread);
    free(row);
    return finite || refuse("a weight", "is not finite");
}

/* (weight, bias) makes a 16-bit layer, and (weight, bias, gains, means) an 8-bit one. */
static bool read_linear(PyObject *parts, Encoder *encoder, int inputs, int outputs,
                        Linear *linear) {
    PyObject *weight, *bias, *gains = NULL, *means = Py_None;
    if (!is_tuple(parts, "a linear layer")) return false;
    if (!PyArg_ParseTuple(parts, "OO|OO", &weight, &bias, &gains, &means)) return false;
    *linear = (Linear){.inputs = inputs, .outputs = outputs, .narrow = gains != NULL};
    place_linear(encoder, linear);

    Py_buffer weights = {0}, centres = {0};
    bool ok = borrow(weight, "a weight", "f", (Py_ssize_t)inputs * outputs, 0, &weights) &&
              copy_floats(bias, "a bias", outputs, linear->bias) &&
              (!gains || (copy_floats(gains, "gains", inputs, linear->gains) &&
                          borrow(means, "means", "f", inputs, 0, &centres))) &&
              pack(linear, weights.buf, centres.buf);
    PyBuffer_Release(&weights);
    PyBuffer_Release(&centres);
    return ok;
}

static bool set_attention(const Encoder *encoder, int rotation, int reach, Layer *layer) {
    ptrdiff_t table = (ptrdiff_t)encoder->window * (encoder->hidden / encoder->heads);
    if (rotation < -1 || rotation >= encoder->rotation_count) {
        return refuse("a layer's rotation", "is not among the tables");
    }
    layer->rotation = rotation < 0 ? NULL : encoder->rotations + rotation * table;
    layer->reach = smaller(reach, encoder->window);
    return reach >= 0 || refuse("a layer's reach", "is negative");
}

static bool read_layer(PyObject *parts, Encoder *encoder, Layer *layer) {
    int hidden = encoder->hidden, inner = encoder->inner, rotation, reach;
    PyObject *qkv, *out, *up, *down, *attention_norm, *output_norm;
    return is_tuple(parts, "a layer") &&
           PyArg_ParseTuple(parts, "OOOOOOii", &qkv, &out, &up, &down, &attention_norm,
                            &output_norm, &rotation, &reach) &&
           set_attention(encoder, rotation, reach, layer) &&
           read_linear(qkv, encoder, hidden, 3 * hidden, &layer->linears[QKV]) &&
           read_linear(out, encoder, hidden, hidden, &layer->linears[ATTENTION_OUT]) &&
           read_linear(up, encoder, hidden, up_outputs(encoder), &layer->linears[UP]) &&
           read_linear(down, encoder, inner, hidden, &layer->linears[DOWN]) &&
           read_norm(attention_norm, hidden, &layer->attention_norm) &&
           read_norm(output_norm, hidden, &layer->output_norm);
}

static bool read_layers(PyObject *layers, Encoder *encoder) {
    Py_ssize_t depth = PyTuple_Size(layers);
    if (depth < 1 || depth > MAX_DEPTH) return refuse("the layers", "must number 1 to 1024");
    encoder->depth = (int)depth;
    encoder->layers = calloc(depth, sizeof(Layer));
    if (!encoder->layers || !map_arena(encoder)) return out_of_memory();
    for (int i = 0; i < depth; i++) {
        PyObject *parts = PyTuple_GetItem(layers, i);
        if (!read_layer(parts, encoder, &encoder->layers[i])) return false;
    }
    return true;
}

static bool check_shape(const Encoder *encoder) {
    int hidden = encoder->hidden, inner = encoder->inner, heads = encoder->heads;
    if (hidden < 1 || inner < hidden || inner > MAX_WIDTH || hidden % MIX_WIDTH ||
        inner % MIX_WIDTH) {
        return refuse("the hidden and inner widths",
                      "must be rising multiples of 128, up to 16384");
    }
    if (heads < 1 || hidden % heads || hidden / heads % HEAD_STEP) {
        return refuse("a head's width", "must be a multiple of 32");
    }
    if (encoder->window < 1 || encoder->window > MAX_WINDOW) {
        return refuse("the window", "must be 1 to 16384 tokens");
    }
    return encoder->vocabulary > 0 || refuse("the vocabulary", "is empty");
}

static void free_packed(Packed *packed) {
    free_layers(&packed->encoder);
    PyBuffer_Release(&packed->words);
    PyBuffer_Release(&packed->positions);
    PyBuffer_Release(&packed->rotations);
    free(packed);
}

static void free_capsule(PyObject *capsule) {
    free_packed(PyCapsule_GetPointer(capsule, CAPSULE_NAME));
}

static bool borrow_tables(PyObject *words, PyObject *positions, PyObject *rotations,
                          Packed *packed) {
    Encoder *encoder = &packed->encoder;
    Py_ssize_t hidden = encoder->hidden, places = encoder->window * hidden;
    bool ok = borrow(words, "the word table", "f", encoder->vocabulary * hidden, 0, &packed->words) &&
              (positions == Py_None ||
               borrow(positions, "the position table", "f", places, 0, &packed->positions)) &&
              borrow(rotations, "the rotations", "f", ANY_COUNT, 0, &packed->rotations);
    encoder->words = packed->words.buf;
    encoder->positions = packed->positions.buf;
    encoder->rotations = packed->rotations.buf;
    encoder->rotation_count = packed->rotations.len / sizeof(float) / (places / encoder->heads);
    return ok;
}

static bool read_encoder(PyObject *arguments, Packed *packed) {
    Encoder *encoder = &packed->encoder;
    PyObject *words, *positions, *rotations, *norm, *layers;
    int pools_first, pre_norm, gated;
    if (!PyArg_ParseTuple(arguments, "(iiiii)(ppp)OOOOO!", &encoder->hidden, &encoder->inner,
                          &encoder->heads, &encoder->vocabulary, &encoder->window, &pools_first,
                          &pre_norm, &gated, &words, &positions, &rotations, &norm, &PyTuple_Type,
                          &layers)) {
        return false;
    }
    encoder->pools_first = pools_first;
    encoder->pre_norm = pre_norm;
    encoder->gated = gated;
    return check_shape(encoder) && borrow_tables(words, positions, rotations, packed) &&
           read_norm(norm, encoder->hidden, &encoder->embedding_norm) &&
           read_layers(layers, encoder);
}

PyObject *build_encoder(PyObject *arguments) {
    Packed *packed = calloc(1, sizeof(Packed));
    if (!packed) return PyErr_NoMemory();
    PyObject *capsule =
        read_encoder(arguments, packed) ? PyCapsule_New(packed, CAPSULE_NAME, free_capsule) : NULL;
    if (!capsule) free_packed(packed);
    return capsule;
}
