/* Reads the addresses and layouts of many tensors at once. fingerprint.py says why, and is the only caller.
 *
 * It asks torch through DLPack's C exchange interface, so it is tied to no torch version.
 */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdint.h>

/* The parts of DLPack 1.x that are used here, laid out as that standard says. */
typedef struct {
    char *data;
    int32_t device_type, device_id, dimensions;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} View;

typedef struct {
    uint32_t major, minor;
    void *older, *allocate, *export_owned, *import_owned;
    int (*view)(void *tensor, View *view);
} Exchange;

typedef struct {
    const Exchange *exchange;
    PyTypeObject *tensor, *parameter;
    uint64_t hash;
    int64_t *addresses; /* null: identities and addresses go into the hash instead */
} Walk;

static inline void add(Walk *walk, uint64_t value) {
    walk->hash = (walk->hash ^ value) * 0x9E3779B97F4A7C15;
    walk->hash ^= walk->hash >> 29;
}

/* Returns 0 for a tensor that has no plain memory, such as a sparse one or a subclass. */
static int add_item(Walk *walk, PyObject *item) {
    int64_t address = 0;
    if (Py_TYPE(item) == walk->tensor || Py_TYPE(item) == walk->parameter) {
        View view;
        if (walk->exchange->view(item, &view)) return PyErr_Clear(), 0;
        address = (int64_t)(view.data + view.byte_offset);
        add(walk, (uint64_t)view.device_type << 48 | (uint64_t)(uint16_t)view.device_id << 32 |
                      view.dimensions << 16 | view.code << 8 | view.bits);
        for (int d = 0; d < view.dimensions; d++) {
            add(walk, view.shape[d]);
            if (view.strides) add(walk, view.strides[d]);
        }
    } else if (item != Py_None && PyType_IsSubtype(Py_TYPE(item), walk->tensor)) {
        return 0;
    }
    add(walk, walk->addresses ? item == Py_None : (uint64_t)item);
    if (walk->addresses)
        *walk->addresses++ = address;
    else
        add(walk, address);
    return 1;
}

static int add_group(Walk *walk, PyObject *group) {
    PyObject *item;
    Py_ssize_t at = 0;
    if (PyDict_Check(group)) {
        while (PyDict_Next(group, &at, NULL, &item))
            if (!add_item(walk, item)) return 0;
        return 1;
    }
    if (!PyList_Check(group)) return 0;
    for (Py_ssize_t size = PyList_Size(group); at < size; at++)
        if (!add_item(walk, PyList_GetItem(group, at))) return 0;
    return 1;
}

/* The arguments of both functions are (exchange capsule, Tensor, Parameter, list). */
static PyObject *begin(PyObject *arguments, Walk *walk) {
    PyObject *capsule, *list;
    if (!PyArg_ParseTuple(arguments, "OO!O!O!", &capsule, &PyType_Type, &walk->tensor, &PyType_Type,
                          &walk->parameter, &PyList_Type, &list))
        return NULL;
    if (!(walk->exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api"))) return NULL;
    if (walk->exchange->major == 1 && walk->exchange->view) return list;
    PyErr_SetString(PyExc_ValueError, "this version of DLPack's exchange interface is not known");
    return NULL;
}

static PyObject *fingerprint(PyObject *module, PyObject *arguments) {
    Walk walk = {.hash = 1};
    PyObject *groups = begin(arguments, &walk);
    if (!groups) return NULL;
    for (Py_ssize_t at = 0, size = PyList_Size(groups); at < size; at++) {
        add(&walk, at);
        if (!add_group(&walk, PyList_GetItem(groups, at))) Py_RETURN_NONE;
    }
    return PyLong_FromUnsignedLongLong(walk.hash);
}

static PyObject *locate(PyObject *module, PyObject *arguments) {
    Walk walk = {.hash = 1};
    PyObject *tensors = begin(arguments, &walk);
    PyObject *addresses = tensors ? PyBytes_FromStringAndSize(NULL, 8 * PyList_Size(tensors)) : NULL;
    if (!addresses) return NULL;
    walk.addresses = (int64_t *)PyBytes_AsString(addresses);
    if (add_group(&walk, tensors)) return Py_BuildValue("NK", addresses, (unsigned long long)walk.hash);
    Py_DECREF(addresses);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"fingerprint", fingerprint, METH_VARARGS, "A hash of what some lists and dicts hold, or None."},
    {"locate", locate, METH_VARARGS, "Some tensors' addresses and a hash of their layouts, or None."},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_fingerprint", NULL, 0, functions};

PyMODINIT_FUNC PyInit__fingerprint(void) { return PyModule_Create(&definition); }
