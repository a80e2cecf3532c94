/* What the host code knows of kernels, launches and a context. The generated tables fill these in. */

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define KRN_LOG_LAUNCHES 8192
#define KRN_RECENT_BITS 12
#define KRN_GOLDEN UINT64_C(0x9E3779B97F4A7C15)
#define KRN_SPARES 256
#define KRN_MESSAGE_BYTES 16384
#define KRN_COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define KRN_UNUSED __attribute__((unused))
#define KRN_GET(type, block, offset) (*(type *)memcpy(&(type){0}, (const unsigned char *)(block) + (offset), sizeof(type)))
#define KRN_LET(name, value) KRN_UNUSED const krn_wide name = (value)
#define KRN_TRY(call) do { const int krn_status = (call); if (krn_status != KRN_OK) return krn_status; } while (0)

enum { KRN_OK, KRN_MISMATCH, KRN_BAD_ARGUMENT, KRN_FAULT, KRN_DEVICE_ERROR };

/* A slot in a report is one of these, or the number of an integer of the evidence. See compiler/reports.py. */
enum { KRN_NONE = -1, KRN_ITEM = -2, KRN_OTHER_ITEM = -3, KRN_OTHER_DID = -4 };

typedef struct {
    const char *text;
    int slot; /* after it; KRN_NONE ends the whole */
} krn_piece;

typedef struct {
    const krn_piece *text;
    bool is_less; /* it applies if this tells how the two compare */
    int left, right;
} krn_label;

/* Types are one letter each: bool, signed, unsigned (u64), f32 and f64 are b, i, u, f and d. */
typedef struct {
    const char *kind, *did;
    const krn_piece *message;
    const krn_label *labels;
    const krn_piece *other_label; /* a race's, whose other work-item and site are at `other_at` in the evidence */
    int other_at;
    const char *excerpt; /* up to the caret's label */
    int gutter;
    const char *evidence; /* each integer's type */
} krn_site;

typedef struct {
    const char *text; /* before the value */
    char type;        /* 0 ends the line */
} krn_printed;

typedef struct {
    enum { KRN_DATA, KRN_COUNTERS, KRN_HISTORY, KRN_FAULTS, KRN_PRINTS } role;
    int accessor;
    size_t element_bytes, history_bytes; /* for each element */
} krn_pointer;

typedef struct krn_context krn_context;
typedef struct krn_dispatch krn_dispatch;

/* One device function. */
typedef struct {
    const char *name;
    int number; /* in the library */
    int axes;
    int64_t threads, local_bytes, leading_bytes;
    bool has_dynamic_memory;
    bool merges; /* it finishes the entry before it, on one block, if that took several */
} krn_entry;

/* A variant's code for one kind of device. */
typedef struct {
    int number; /* in the library */
    int64_t local_bytes;
    void (*plan_and_work[2])(void); /* cpu */
    const krn_entry *entries; /* a launch runs them one after another */
    int entry_count;
    int (*dispatch)(krn_context *ctx, krn_dispatch *dispatch); /* lays out the grids, and launches the entries */
    int64_t parameter_bytes;
    bool is_indirect;          /* the argument block is too large to pass by value */
    const char *const *source; /* opencl: its lines, then NULL */
    bool needs_f64, needs_atomics64, needs_denormals, needs_division;
    bool needs_units; /* cuda: a card that has matrix units rounds in another way */
} krn_code;

typedef struct {
    bool may_fault;
    int pointer_count;
    const krn_pointer *pointers;
    krn_code code[KRN_KINDS]; /* for each kind of device; the first serves those that have none */
} krn_variant;

typedef struct {
    const char *name;
    int axes;
    bool has_slopes; /* a work-item's variable is its position plus multiples of the earlier positions */
    int64_t group_size;
    const krn_site *sites;
    const krn_printed *const *prints;
} krn_kernel;

/* A place in the generated code that launches a kernel. */
typedef struct {
    const krn_kernel *kernel;
    int recalled;            /* how many integers a report needs: the domain, its slopes, and the loops' variables */
    const char *const *note; /* in a program: the pieces around those variables, then NULL */
} krn_origin;

typedef struct {
    void *memory;
    size_t room;
} krn_block;

/* A parameter or a temporary. A swap trades all of this. */
typedef struct {
    krn_block block;
    size_t bytes;
    int home; /* 1 + the number of the parameter that the caller gave this memory for; 0 if it is the library's */
    KRN_LINKED(stack) *stack;
} krn_buffer;

typedef struct {
    const krn_origin *origin;
    const krn_variant *variant;
    uint64_t *block;
    size_t block_bytes;
    krn_buffer *const *operands;
    const krn_wide *recalled;
    int64_t dynamic_local_bytes;
} krn_call;

typedef struct {
    const krn_origin *origin;
    krn_wide recalled[KRN_MAX_RECALLED];
} krn_logged;

typedef struct {
    char text[KRN_MESSAGE_BYTES];
    size_t length;
} krn_text;

struct krn_context {
    int broken; /* why creating it failed */
    char device_name[32];
    struct krn_device *device;
    void *faults, *prints;
    krn_block scratch, block, spares[KRN_SPARES];
    int spare_count;
    uint64_t launches, allocations;
    krn_text message, fault;
    /* The launches that may have faulted since the record was read. A launch id's low bits find its own. */
    size_t log_length, recent[1 << KRN_RECENT_BITS];
    krn_logged log[KRN_LOG_LAUNCHES];
};

__attribute__((format(printf, 2, 0))) static void krn_append_list(krn_text *to, const char *format, va_list values) {
    const size_t room = sizeof to->text - to->length;
    const int wanted = vsnprintf(to->text + to->length, room, format, values);
    if (wanted > 0) to->length += (size_t)wanted < room ? (size_t)wanted : room - 1;
}

__attribute__((format(printf, 2, 3))) static void krn_append(krn_text *to, const char *format, ...) {
    va_list values;
    va_start(values, format);
    krn_append_list(to, format, values);
    va_end(values);
}

__attribute__((format(printf, 3, 4))) static int krn_fail(krn_context *ctx, int status, const char *format, ...) {
    va_list values;
    va_start(values, format);
    ctx->message.length = 0;
    krn_append_list(&ctx->message, format, values);
    va_end(values);
    return status;
}

static int krn_no_room(krn_context *ctx, size_t bytes) {
    return krn_fail(ctx, KRN_DEVICE_ERROR, "out of memory: %s has no room for %zu bytes", ctx->device_name, bytes);
}

static int krn_within(krn_context *ctx, const krn_kernel *kernel, krn_wide amount, int64_t limit, const char *what) {
    if (amount <= limit) return KRN_OK;
    return krn_fail(ctx, KRN_BAD_ARGUMENT, "kernel %s needs %" PRId64 " %s, but the limit on %s is %" PRId64,
                    kernel->name, krn_clamped(amount), what, ctx->device_name, limit);
}

/* Where an argument lies: `offset` bytes into `base`, with `size` bytes to go if the device can tell. */
typedef struct {
    const void *base;
    uint64_t offset, size;
} krn_place;

/* Each target defines these. Work takes effect in the order given; a read and a write have ended on return. */
static int krn_open(krn_context *ctx, void *queue);
static void krn_close(krn_context *ctx);
static void *krn_queue(krn_context *ctx);
static int krn_allocate(krn_context *ctx, size_t bytes, void **memory);
static void krn_release(krn_context *ctx, void *memory);
static int krn_locate(krn_context *ctx, void *memory, krn_place *place);
static int krn_write(krn_context *ctx, void *memory, const void *data, size_t bytes);
static int krn_read(krn_context *ctx, void *data, void *memory, size_t bytes);
/* As a write, but without a wait, so the data must be constant. */
KRN_UNUSED static int krn_send(krn_context *ctx, void *memory, const void *data, size_t bytes);
KRN_UNUSED static int krn_copy(krn_context *ctx, void *to, size_t to_offset, void *from, size_t from_offset, size_t bytes);
static int krn_zero(krn_context *ctx, void *memory, size_t bytes);
static int krn_wait(krn_context *ctx);
/* `pointers` has room for one more. */
static int krn_run(krn_context *ctx, const krn_call *call, void **pointers);
