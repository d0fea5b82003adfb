/* Gathers rows, and casts and normalises them, in one pass and without the GIL.
 *
 * It also stacks samples, computes the shuffle, packs documents, resizes images, and reads many
 * ranges of files in one call. The caller of each function has Python code for the same bits.
 */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* The loops are plain C. They are compiled twice, and the loader picks one for the CPU. */
#if defined(__x86_64__) && defined(__GLIBC__) && __has_attribute(target_clones)
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#define INSTRUCTIONS (__builtin_cpu_supports("avx2") ? "AVX2" : "baseline")
#else
#define VECTORISED
#define INSTRUCTIONS "baseline"
#endif
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#define LINE 64                 /* bytes in a cache line */
#define PIECE 256               /* values that are converted between two prefetches */
#define PREFETCHED 2048         /* bytes that are asked for ahead of the copy */
#define STREAMED_FROM (1 << 22) /* a larger result bypasses the cache, which it would flush */
#define RELEASED_FROM (1 << 14) /* for fewer bytes, giving up the GIL costs more than the work */

/* Rounding to 16 bits, to the nearest even. NaNs come out as in NumPy and ml_dtypes. */

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

static inline uint32_t pick(int condition, uint32_t yes, uint32_t no) {
    uint32_t mask = -(uint32_t)condition; /* a branch would keep the loop from being vectorised */
    return (yes & mask) | (no & ~mask);
}

static inline uint16_t to_bfloat16(float value) {
    uint32_t bits = bits_of(value), rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return pick((bits & 0x7FFFFFFF) > 0x7F800000, (bits >> 16 & 0x8000) | 0x7FC0, rounded);
}

static inline uint16_t to_float16(float value) {
    uint32_t bits = bits_of(value), size = bits & 0x7FFFFFFF, payload = size >> 13 & 0x3FF;
    uint32_t normal = (size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13;
    /* Beside 0.5, a float's last place is a subnormal float16's, so the addition rounds. */
    uint32_t subnormal = bits_of(__builtin_fabsf(value) + 0.5f) - 0x3F000000;
    uint32_t nan = 0x7C00 + payload + (payload == 0);
    uint32_t large = pick(size > 0x7F800000, nan, 0x7C00);
    uint32_t half = pick(size >= 0x47800000, large, pick(size < 0x38800000, subnormal, normal));
    return (bits >> 16 & 0x8000) | half;
}

/* One loop for each pair of types. `step` is 0 if all values share one shift and one scale. */

typedef void Loop(const void *from, void *to, Py_ssize_t count, const float *shift,
                  const float *scale, int step);

#define EACH(value) for (Py_ssize_t i = 0; i < count; i++) out[i] = value

#define DEFINE(from_name, From, to_name, To, cast, normalises)                                    \
    VECTORISED static void from_name##_to_##to_name(const void *from, void *to, Py_ssize_t count, \
                                                    const float *shift, const float *scale,       \
                                                    int step) {                                   \
        typedef From Stored __attribute__((aligned(1))); /* a file's rows may lie anywhere */     \
        typedef To Written __attribute__((aligned(1)));                                           \
        const Stored *restrict in = from;                                                         \
        Written *restrict out = to;                                                               \
        if (!(normalises) || !shift) {                                                            \
            EACH(cast(in[i]));                                                                    \
        } else if (step) {                                                                        \
            EACH(cast(((float)in[i] - shift[i]) * scale[i]));                                     \
        } else {                                                                                  \
            const float minus = *shift, times = *scale;                                           \
            EACH(cast(((float)in[i] - minus) * times));                                           \
        }                                                                                         \
    }

#define TO_FLOATS(X, name, From)                    \
    X(name, From, float32, float, (float), 1)       \
    X(name, From, float16, uint16_t, to_float16, 1) \
    X(name, From, bfloat16, uint16_t, to_bfloat16, 1)
#define TO_INTEGERS(X, name, From)              \
    X(name, From, int32, int32_t, (int32_t), 0) \
    X(name, From, int64, int64_t, (int64_t), 0)
#define PAIRS(X)                                                    \
    TO_FLOATS(X, uint8, uint8_t) TO_INTEGERS(X, uint8, uint8_t)     \
    TO_FLOATS(X, int8, int8_t) TO_INTEGERS(X, int8, int8_t)         \
    TO_FLOATS(X, uint16, uint16_t) TO_INTEGERS(X, uint16, uint16_t) \
    TO_FLOATS(X, int16, int16_t) TO_INTEGERS(X, int16, int16_t)     \
    TO_FLOATS(X, float32, float)                                    \
    X(int32, int32_t, int64, int64_t, (int64_t), 0)                 \
    X(uint32, uint32_t, int64, int64_t, (int64_t), 0)               \
    X(float64, double, float32, float, (float), 0)

PAIRS(DEFINE)

#define LIST(from_name, From, to_name, To, cast, normalises) \
    {#from_name, #to_name, sizeof(From), sizeof(To), normalises, from_name##_to_##to_name},

static const struct Pair {
    const char *from, *to;
    Py_ssize_t from_size, to_size;
    int normalises;
    Loop *loop;
} pairs[] = {{"", "", 1, 1, 0, NULL}, PAIRS(LIST)}; /* the first copies bytes */

#define PAIR_COUNT ((Py_ssize_t)(sizeof pairs / sizeof *pairs))

/* The work of one call. */

typedef struct {
    const struct Pair *pair;
    const char *source;
    const char *indices; /* int64s, or NULL for the rows in order */
    char *out;
    Py_ssize_t length, stride, width; /* the source's rows, their distance and their values */
    Py_ssize_t rows, index_stride;
    const float *shift, *scale;
    Py_ssize_t channels, run; /* each of these constants serves `run` values, in a cycle */
} Task;

static inline int64_t index_at(const Task *task, Py_ssize_t row) {
    int64_t index = row;
    if (task->indices) memcpy(&index, task->indices + row * task->index_stride, 8);
    return index;
}

static void stream(char *to, const char *from, Py_ssize_t size) {
#ifdef __SSE2__
    Py_ssize_t done = -(uintptr_t)to % LINE;
    memcpy(to, from, done);
    for (; done + LINE <= size; done += LINE)
        for (Py_ssize_t at = done; at < done + LINE; at += 16)
            _mm_stream_si128((__m128i *)(to + at), _mm_loadu_si128((const __m128i *)(from + at)));
    to += done, from += done, size -= done;
#endif
    memcpy(to, from, size);
}

static inline void prefetch(uintptr_t row, Py_ssize_t start, Py_ssize_t stop) {
    for (uintptr_t at = (row + start) & -LINE; row && at < row + stop; at += LINE)
        __builtin_prefetch((void *)at); /* it cannot fault, whatever the address */
}

/* Before each piece of the row it asks for the same piece of `next`, so reads overlap writes. */
static void convert_row(const Task *task, const char *from, char *to, uintptr_t next) {
    const struct Pair *pair = task->pair;
    const float *shift = task->shift, *scale = task->scale;
    int step = task->run == 1;
    Py_ssize_t span = !shift ? task->width : step ? task->channels : task->run;
    Py_ssize_t piece = next ? PIECE : span, channel = 0, within = 0, count;
    for (Py_ssize_t done = 0; done < task->width; done += count) {
        count = Py_MIN(Py_MIN(piece, span - within), task->width - done);
        Py_ssize_t at = step ? within : channel;
        prefetch(next, done * pair->from_size, (done + count) * pair->from_size);
        pair->loop(from + done * pair->from_size, to + done * pair->to_size, count,
                   shift ? shift + at : NULL, shift ? scale + at : NULL, step);
        if ((within += count) < span) continue;
        within = 0, channel = channel + 1 < task->channels ? channel + 1 : 0;
    }
}

/* Returns how many rows were done, which is fewer if an index is out of range. */
static Py_ssize_t gather_rows(const Task *task) {
    Py_ssize_t size = task->width * task->pair->from_size, row;
    Py_ssize_t written = task->width * task->pair->to_size;
    Py_ssize_t ahead = 1 + PREFETCHED / Py_MAX(size, LINE);
    int streams = size >= 16 * LINE && written * task->rows >= STREAMED_FROM;
    for (row = 0; row < task->rows; row++) {
        int64_t index = index_at(task, row);
        if (index < 0 || index >= task->length) break;
        const char *from = task->source + index * task->stride;
        char *to = task->out + row * written;
        uintptr_t next = 0;
        if (task->indices && row + ahead < task->rows)
            next = (uintptr_t)task->source + (uintptr_t)index_at(task, row + ahead) * task->stride;
        if (task->pair->loop) {
            convert_row(task, from, to, next);
            continue;
        }
        prefetch(next, 0, Py_MIN(size, PREFETCHED));
        if (size == 8) memcpy(to, from, 8); /* of a known size, it is one instruction */
        else if (size == 4) memcpy(to, from, 4);
        else if (streams) stream(to, from, size);
        else memcpy(to, from, size);
    }
#ifdef __SSE2__
    _mm_sfence();
#endif
    return row;
}

/* Touching a mapped file past its end raises SIGBUS. Within a gather that becomes an error. */

static _Thread_local sigjmp_buf *volatile gathering;
static struct sigaction earlier;

static void on_bus_error(int number, siginfo_t *info, void *context) {
    if (gathering) siglongjmp(*gathering, 1);
    sigaction(number, &earlier, NULL); /* the fault repeats, and goes where it would have gone */
    if (info->si_code <= 0) raise(number);
}

static PyObject *catch_bus_errors(PyObject *module, PyObject *unused) {
    static int installed;
    struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_NODEFER};
    if (!installed && sigaction(SIGBUS, &action, &earlier))
        return PyErr_SetFromErrno(PyExc_OSError);
    installed = 1;
    Py_RETURN_NONE;
}

static Py_ssize_t guarded(const Task *task) {
    sigjmp_buf jump;
    Py_ssize_t done;
    if (sigsetjmp(jump, 0)) {
        done = -1;
    } else {
        gathering = &jump;
        done = gather_rows(task);
    }
    gathering = NULL;
    return done;
}

/* The bytes of one row, or -1 if they do not lie together. */
static Py_ssize_t row_size(const Py_buffer *view) {
    Py_ssize_t size = view->itemsize;
    for (int axis = view->ndim - 1; axis > 0; size *= view->shape[axis--])
        if (view->shape[axis] > 1 && view->strides[axis] != size) return -1;
    return view->ndim ? size : -1;
}

static PyObject *run(Task *task, Py_buffer *source, Py_buffer *indices, Py_buffer *out) {
    Py_ssize_t size = row_size(source), done;
    if (size < 0 || !PyBuffer_IsContiguous(out, 'C')) Py_RETURN_FALSE;
    task->source = source->buf, task->out = out->buf, task->stride = source->strides[0];
    task->rows = task->length = source->shape[0], task->width = size / task->pair->from_size;
    if (indices) {
        if (indices->ndim != 1 || indices->itemsize != 8) Py_RETURN_FALSE;
        task->indices = indices->buf, task->index_stride = indices->strides[0];
        task->rows = indices->shape[0];
    } else if (task->stride == size || task->length == 1) {
        task->width *= task->length, task->rows = task->length = 1;
    }
    if (size % task->pair->from_size || out->len != task->rows * task->width * task->pair->to_size)
        return PyErr_Format(PyExc_ValueError, "out has %zd bytes, for %zd rows of %zd values.",
                            out->len, task->rows, task->width);
    PyThreadState *state = out->len >= RELEASED_FROM ? PyEval_SaveThread() : NULL;
    done = guarded(task);
    if (state) PyEval_RestoreThread(state);
    if (done < 0) return PyErr_Format(PyExc_EOFError, "A mapped file ended, or could not be read.");
    if (done < task->rows)
        return PyErr_Format(PyExc_IndexError, "Index %lld is not one of %zd rows.",
                            (long long)index_at(task, done), task->length);
    Py_RETURN_TRUE;
}

/* gather(pair, constants, run, source, indices, out), where constants has the float32 shifts and
 * then the scales, or is empty. It returns False, and does nothing, for a layout that it lacks. */
static PyObject *gather(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    Task task = {0};
    Py_buffer source = {0}, indices = {0}, out = {0};
    Py_ssize_t pair, size;
    PyObject *result = NULL;
    char *constants;
    if (count != 6) return PyErr_Format(PyExc_TypeError, "gather takes six arguments.");
    pair = PyLong_AsSsize_t(args[0]), task.run = PyLong_AsSsize_t(args[2]);
    if (PyErr_Occurred() || PyBytes_AsStringAndSize(args[1], &constants, &size)) return NULL;
    if (pair < 0 || pair >= PAIR_COUNT || task.run < 1 || (size && !pairs[pair].normalises))
        return PyErr_Format(PyExc_ValueError, "There is no such conversion.");
    task.pair = &pairs[pair], task.channels = size / (2 * sizeof(float));
    if (task.channels)
        task.shift = (const float *)constants, task.scale = task.shift + task.channels;
    if (!PyObject_GetBuffer(args[3], &source, PyBUF_STRIDES) &&
        (args[4] == Py_None || !PyObject_GetBuffer(args[4], &indices, PyBUF_STRIDES)) &&
        !PyObject_GetBuffer(args[5], &out, PyBUF_STRIDES | PyBUF_WRITABLE))
        result = run(&task, &source, indices.obj ? &indices : NULL, &out);
    PyBuffer_Release(&source), PyBuffer_Release(&indices), PyBuffer_Release(&out);
    return result;
}

/* The head of NumPy's array, which its ABI fixes. A buffer would cost more than a sample's copy. */
typedef struct {
    PyObject_HEAD
    char *data;
    int rank;
    Py_ssize_t *shape, *strides;
    PyObject *base, *dtype;
    int flags;
} Array;

#define C_CONTIGUOUS 1

/* stack(samples, size, out), for a tuple that starts with a plain array of `size` bytes. It returns
 * whether all are contiguous arrays of that dtype and shape. If so, it fills `out`, if any. */
static PyObject *stack(PyObject *module, PyObject *args) {
    PyObject *samples, *target;
    Py_buffer out;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "O!nO", &PyTuple_Type, &samples, &size, &target)) return NULL;
    Py_ssize_t count = PyTuple_Size(samples);
    Array *first = (Array *)PyTuple_GetItem(samples, 0);
    if (!first) return NULL;
    for (Py_ssize_t i = 0; i < count; i++) {
        Array *one = (Array *)PyTuple_GetItem(samples, i);
        if (Py_TYPE((PyObject *)one) != Py_TYPE((PyObject *)first) || one->dtype != first->dtype ||
            one->rank != first->rank || !(one->flags & C_CONTIGUOUS) ||
            (one->rank && memcmp(one->shape, first->shape, one->rank * sizeof *one->shape)))
            Py_RETURN_FALSE;
    }
    if (target == Py_None) Py_RETURN_TRUE;
    if (PyObject_GetBuffer(target, &out, PyBUF_WRITABLE)) return NULL;
    int fits = out.len == count * size;
    for (Py_ssize_t i = 0; fits && i < count; i++) {
        const char *from = ((Array *)PyTuple_GetItem(samples, i))->data;
        PyThreadState *state = size >= RELEASED_FROM ? PyEval_SaveThread() : NULL;
        memcpy((char *)out.buf + i * size, from, size);
        if (state) PyEval_RestoreThread(state);
    }
    PyBuffer_Release(&out);
    return PyBool_FromLong(fits);
}

/* shuffle(tables, bits, high_base, size, start, out) is the tabulated Feistel network of
 * _util/permutation.py. Each row of `tables` has the high digit's moves, then the low one's. */
static PyObject *shuffle(PyObject *module, PyObject *args) {
    Py_buffer tables, out;
    int bits;
    unsigned int high_base, size, start;
    if (!PyArg_ParseTuple(args, "y*iIIIw*", &tables, &bits, &high_base, &size, &start, &out))
        return NULL;
    const uint64_t *first = tables.buf, *end = first + tables.len / 8;
    const uint64_t low_base = (uint64_t)1 << bits;
    for (Py_ssize_t i = 0; i < out.len / 8; i++) {
        uint64_t value = start + i;
        do {
            uint64_t low = value & (low_base - 1), high = value >> bits;
            for (const uint64_t *round = first; round < end; round += low_base + high_base) {
                high += round[low];
                high = Py_MIN(high, high - high_base);
                low = (low + round[low_base + high]) & (low_base - 1);
            }
            value = high << bits | low;
        } while (value >= size);
        ((int64_t *)out.buf)[i] = value;
    }
    PyBuffer_Release(&tables), PyBuffer_Release(&out);
    Py_RETURN_NONE;
}

/* best_fit(sizes, capacity, bins), for int64 arrays. _kernels/packing.py states the rule. */
static PyObject *best_fit(PyObject *module, PyObject *args) {
    Py_buffer sizes, bins;
    Py_ssize_t capacity, open = 0, opened = 0;
    if (!PyArg_ParseTuple(args, "y*nw*", &sizes, &capacity, &bins)) return NULL;
    Py_ssize_t count = Py_MIN(sizes.len, bins.len) / 8;
    struct { int64_t room, bin; } *rooms = PyMem_Malloc((count + 1) * sizeof *rooms); /* rising */
    for (Py_ssize_t i = 0; rooms && i < count; i++) {
        int64_t size = ((const int64_t *)sizes.buf)[i];
        Py_ssize_t at = 0;
        for (Py_ssize_t end = open; at < end;) {
            Py_ssize_t middle = (at + end) / 2;
            if (rooms[middle].room < size) at = middle + 1;
            else end = middle;
        }
        if (at == open) rooms[open].room = capacity, rooms[open++].bin = opened++;
        int64_t room = rooms[at].room - size, bin = ((int64_t *)bins.buf)[i] = rooms[at].bin;
        if (!room) {
            memmove(rooms + at, rooms + at + 1, (--open - at) * sizeof *rooms);
            continue;
        }
        for (; at && rooms[at - 1].room >= room; at--) rooms[at] = rooms[at - 1];
        rooms[at].room = room, rooms[at].bin = bin;
    }
    PyBuffer_Release(&sizes), PyBuffer_Release(&bins);
    if (!rooms) return PyErr_NoMemory();
    PyMem_Free(rooms);
    Py_RETURN_NONE;
}

enum { IDS, LABELS, POSITIONS };

VECTORISED static void count_up(int64_t *out, Py_ssize_t count, int64_t first, int64_t step) {
    for (Py_ssize_t i = 0; i < count; i++, first += step) out[i] = first;
}

/* write_rows(field, pair, values, segments, eos, fill, out) is that of _kernels/packing.py. The pair
 * converts the values to int64, and `fill` is the padding, and also a document's first label. */
static PyObject *write_rows(PyObject *module, PyObject *args) {
    Py_buffer values, segments, out;
    unsigned char field, pair;
    long long eos, fill;
    if (!PyArg_ParseTuple(args, "bby*y*LLw*", &field, &pair, &values, &segments, &eos, &fill, &out))
        return NULL;
    int fits = !pair || (pair < PAIR_COUNT && pairs[pair].to_size == 8);
    Py_ssize_t width = pair && fits ? pairs[pair].from_size : 8;
    Py_ssize_t left = values.len / width, room = out.len / 8;
    const char *from = values.buf;
    const int64_t *next = segments.buf, *end = next + segments.len / 24 * 3;
    int64_t *to = out.buf;
    PyThreadState *state = out.len >= RELEASED_FROM ? PyEval_SaveThread() : NULL;
    for (; fits && next < end; next += 3) {
        int64_t count = next[0], size = count + !!next[1], padding = next[2];
        fits = count >= 0 && count <= left && size > 0 && padding >= 0 && padding <= room - size;
        if (!fits) break;
        if (field == POSITIONS) {
            count_up(to, size, 0, 1), count_up(to + size, padding, 0, 1);
        } else {
            if (pair) pairs[pair].loop(from, to, count, NULL, NULL, 0);
            else memcpy(to, from, count * 8);
            if (size > count) to[count] = eos;
            if (field == LABELS) to[0] = fill;
            count_up(to + size, padding, fill, 0);
        }
        from += count * width, left -= count, to += size + padding, room -= size + padding;
    }
    if (state) PyEval_RestoreThread(state);
    PyBuffer_Release(&values), PyBuffer_Release(&segments), PyBuffer_Release(&out);
    if (!fits || room) return PyErr_Format(PyExc_ValueError, "The segments do not fit the rows.");
    Py_RETURN_NONE;
}

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

typedef struct {
    int fd;
    Py_ssize_t length;
    long long start, size, mtime;
    unsigned long long inode;
    const char *path;
    char *into;
} Read;

static int succeeds(const Read *one) {
    struct stat now;
    if (pread(one->fd, one->into, one->length, one->start) != one->length) return 0;
    return !one->path || (!stat(one->path, &now) && now.st_size == one->size &&
                          now.st_ino == one->inode &&
                          now.st_mtim.tv_sec * 1000000000LL + now.st_mtim.tv_nsec == one->mtime);
}

/* read(requests), for a tuple of (fd, start, length), which may go on with the (path, size, mtime,
 * inode) that the file must have afterwards. It returns a list of bytes, or None if any fails. */
static PyObject *read_ranges(PyObject *module, PyObject *requests) {
    Py_ssize_t count = PyTuple_Size(requests), done = 0;
    if (count < 0) return NULL;
    Read *reads = PyMem_Calloc(count + 1, sizeof *reads);
    PyObject *pieces = reads ? PyList_New(count) : PyErr_NoMemory();
    for (Py_ssize_t i = 0; pieces && i < count; i++) {
        Read *one = &reads[i];
        PyObject *piece = NULL;
        if (PyArg_ParseTuple(PyTuple_GetItem(requests, i), "iLn|yLLK", &one->fd, &one->start,
                             &one->length, &one->path, &one->size, &one->mtime, &one->inode))
            piece = PyBytes_FromStringAndSize(NULL, one->length);
        if (piece) one->into = PyBytes_AsString(piece);
        if (!piece || PyList_SetItem(pieces, i, piece)) Py_CLEAR(pieces);
    }
    if (pieces) {
        Py_BEGIN_ALLOW_THREADS
        while (done < count && succeeds(&reads[done])) done++;
        Py_END_ALLOW_THREADS
    }
    PyMem_Free(reads);
    if (!pieces || done == count) return pieces;
    Py_DECREF(pieces);
    Py_RETURN_NONE;
}

/* read_into(fd, ranges, out), where each row of the int64 `ranges` has a start in the file, a place
 * in `out` and a size. Neighbours are read as one. It returns whether all were read whole. */
static PyObject *read_into(PyObject *module, PyObject *args) {
    Py_buffer ranges, out;
    int fd, whole = 1;
    if (!PyArg_ParseTuple(args, "iy*w*", &fd, &ranges, &out)) return NULL;
    const int64_t *next = ranges.buf, *end = next + ranges.len / 24 * 3;
    Py_BEGIN_ALLOW_THREADS
    while (whole && next < end) {
        int64_t start = next[0], place = next[1], size = 0;
        do size += next[2], next += 3;
        while (next < end && next[0] == start + size && next[1] == place + size);
        whole = place >= 0 && size >= 0 && size <= out.len - place &&
                pread(fd, (char *)out.buf + place, size, start) == size;
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&ranges), PyBuffer_Release(&out);
    return PyBool_FromLong(whole);
}

/* Resizing, with the bits of Pillow's. A row is blended from whole rows, so the loop vectorises. */

#define WEIGHT_BITS 22

static double filter_at(double x, int is_cubic) {
    x = x < 0 ? -x : x;
    if (!is_cubic) return x < 1 ? 1 - x : 0;
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

VECTORISED static void resize_row(const uint8_t *source, Py_ssize_t rows, Py_ssize_t width,
                                  double centre, double spread, int is_cubic,
                                  int32_t *restrict sums, uint8_t *restrict out) {
    double reach = spread * (is_cubic ? 2 : 1), narrowing = 1 / spread, total = 0;
    Py_ssize_t first = centre - reach + 0.5, end = centre + reach + 0.5;
    first = first < 0 ? 0 : first, end = end > rows ? rows : end;
    for (Py_ssize_t y = first; y < end; y++)
        total += filter_at((y - centre + 0.5) * narrowing, is_cubic);
    for (Py_ssize_t x = 0; x < width; x++) sums[x] = 1 << (WEIGHT_BITS - 1);
    for (Py_ssize_t y = first; y < end && total != 0; y++) {
        double share = filter_at((y - centre + 0.5) * narrowing, is_cubic) / total;
        int32_t weight = share * (1 << WEIGHT_BITS) + (share < 0 ? -0.5 : 0.5);
        for (Py_ssize_t x = 0; x < width; x++) sums[x] += weight * source[y * width + x];
    }
    for (Py_ssize_t x = 0; x < width; x++) {
        int32_t level = sums[x] >> WEIGHT_BITS;
        out[x] = level < 0 ? 0 : level > 255 ? 255 : level;
    }
}

/* resize_rows(source, out, width, top, bottom, is_cubic), for rows of `width` bytes. It fills `out`
 * from the part of `source` between `top` and `bottom`, which may cut through rows. */
static PyObject *resize_rows(PyObject *module, PyObject *args) {
    Py_buffer source, out;
    Py_ssize_t width;
    float top, bottom;
    int is_cubic;
    if (!PyArg_ParseTuple(args, "y*w*nffp", &source, &out, &width, &top, &bottom, &is_cubic))
        return NULL;
    int32_t *sums = width > 0 ? PyMem_Calloc(width, sizeof *sums) : NULL;
    if (sums) {
        Py_ssize_t count = out.len / width;
        double step = (double)(bottom - top) / count;
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t y = 0; y < count; y++)
            resize_row(source.buf, source.len / width, width, top + (y + 0.5) * step,
                       step < 1 ? 1 : step, is_cubic, sums, (uint8_t *)out.buf + y * width);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&source), PyBuffer_Release(&out);
    if (!sums) return PyErr_NoMemory();
    PyMem_Free(sums);
    Py_RETURN_NONE;
}

static int fill_module(PyObject *module) {
    PyObject *listed = PyList_New(PAIR_COUNT);
    for (Py_ssize_t i = 0; listed && i < PAIR_COUNT; i++) {
        PyObject *entry = Py_BuildValue("ssi", pairs[i].from, pairs[i].to, pairs[i].normalises);
        if (!entry || PyList_SetItem(listed, i, entry)) Py_CLEAR(listed);
    }
    int failed = PyModule_AddObjectRef(module, "PAIRS", listed);
    Py_XDECREF(listed);
    return failed ? -1 : PyModule_AddStringConstant(module, "INSTRUCTIONS", INSTRUCTIONS);
}

static PyMethodDef methods[] = {
    {"gather", (PyCFunction)(void (*)(void))gather, METH_FASTCALL, NULL},
    {"stack", stack, METH_VARARGS, NULL},
    {"read", read_ranges, METH_O, NULL},
    {"read_into", read_into, METH_VARARGS, NULL},
    {"shuffle", shuffle, METH_VARARGS, NULL},
    {"best_fit", best_fit, METH_VARARGS, NULL},
    {"write_rows", write_rows, METH_VARARGS, NULL},
    {"resize_rows", resize_rows, METH_VARARGS, NULL},
    {"catch_bus_errors", catch_bus_errors, METH_NOARGS, NULL},
    {NULL},
};
static PyModuleDef_Slot slots[] = {{Py_mod_exec, fill_module}, {0}};
static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_native", .m_methods = methods, .m_slots = slots};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
