/* What only C can get wrong in a call: raw pointers and a stack's counts. All else is generated from the guards. */

#define KRN_REFUSE(format, ...) krn_fail(ctx, KRN_BAD_ARGUMENT, "%s: " format, title, __VA_ARGS__)

/* What the caller has passed for an accessor. */
typedef struct {
    const char *name;
    void *memory;
    KRN_LINKED(stack) *stack;
    int axes;
    int64_t shape[KRN_AXES], element_bytes, alignment;
    bool is_written;
    const char *may_be; /* y for each earlier accessor that may be the same array */
    krn_place place;
} krn_given;

static inline int krn_refuse(krn_context *ctx, const char *const *pieces, const krn_wide *values) {
    ctx->message.length = 0;
    krn_append_between(&ctx->message, pieces, values);
    return KRN_BAD_ARGUMENT;
}

/* On success, `given->place.size` is the argument's own. */
static int krn_survey_one(krn_context *ctx, const char *title, krn_given *given) {
    const KRN_LINKED(stack) *stack = given->stack;
    if (stack && (stack->size < 0 || stack->size > stack->capacity))
        return KRN_REFUSE("stack %s has the size %" PRId64 ", but its capacity is %" PRId64, given->name, stack->size,
                          stack->capacity);
    int64_t bytes = given->element_bytes;
    for (int axis = 0; axis < given->axes; axis++) bytes = krn_clamped(krn_mul(bytes, given->shape[axis]));
    if (!bytes) return KRN_OK;
    if (bytes == INT64_MAX) return KRN_REFUSE("%s is larger than any memory", given->name);
    if (!given->memory) return KRN_REFUSE("%s is NULL, but must have %" PRId64 " bytes", given->name, bytes);
    KRN_TRY(krn_locate(ctx, given->memory, &given->place));
    if (given->place.size < (uint64_t)bytes)
        return KRN_REFUSE("%s must have %" PRId64 " bytes, but has %" PRIu64, given->name, bytes, given->place.size);
    if (given->place.offset % (uint64_t)given->alignment)
        return KRN_REFUSE("%s is not aligned to %" PRId64 " bytes", given->name, given->alignment);
    given->place.size = (uint64_t)bytes;
    return KRN_OK;
}

static bool krn_overlap(krn_place a, krn_place b) {
    return a.base == b.base && a.offset < b.offset + b.size && b.offset < a.offset + a.size;
}

static bool krn_are_same(const krn_given *a, const krn_given *b) {
    return a->place.offset == b->place.offset && a->place.size == b->place.size && a->axes == b->axes &&
           !memcmp(a->shape, b->shape, sizeof a->shape);
}

static int krn_survey(krn_context *ctx, const char *title, krn_given *given, int count, bool is_empty,
                      krn_buffer *buffers, bool *is_aliased) {
    for (int number = 0; number < count; number++) {
        krn_given *second = &given[number];
        KRN_TRY(krn_survey_one(ctx, title, second));
        const size_t bytes = (size_t)second->place.size;
        buffers[number] = (krn_buffer){{second->memory, bytes}, bytes, 1 + number, second->stack};
        for (const krn_given *first = given; first < second; first++) {
            if (!(first->is_written || second->is_written) || !krn_overlap(first->place, second->place)) continue;
            if (!krn_are_same(first, second))
                return KRN_REFUSE(KRN_OVERLAP, first->name, second->name, (first->is_written ? first : second)->name);
            if (!is_empty && second->may_be[first - given] != 'y')
                return KRN_REFUSE(KRN_SAME_ARRAY, first->name, second->name);
            *is_aliased = true;
        }
    }
    return KRN_OK;
}
