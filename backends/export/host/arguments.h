/* Checks a launch's arguments, and finds which variant fits them. */

#define KRN_REFUSE(format, ...) krn_fail(ctx, KRN_BAD_ARGUMENT, "kernel %s: " format, call->kernel->name, __VA_ARGS__)

typedef struct {
    bool is_empty, is_small, is_aliased;
} krn_survey;

static void krn_note_size(krn_survey *survey, int64_t size) {
    if (size < -KRN_SMALL || size > KRN_SMALL) survey->is_small = false;
}

static int krn_survey_domain(krn_context *ctx, const krn_call *call, krn_survey *survey) {
    int64_t items = 1;
    for (int axis = 0; axis < call->kernel->axes; axis++)
        if (call->domain[axis][1] <= call->domain[axis][0]) survey->is_empty = true;
    for (int axis = 0; axis < call->kernel->axes && !survey->is_empty; axis++) {
        const int64_t *bounds = call->domain[axis], extent = krn_clamped(krn_sub(bounds[1], bounds[0]));
        if (extent % call->kernel->group[axis])
            return KRN_REFUSE("axis %d of the domain has %" PRId64 " work-items, which is not a multiple of the "
                              "group's %" PRId64, axis, extent, call->kernel->group[axis]);
        items = krn_clamped(krn_mul(items, extent));
        krn_note_size(survey, bounds[0]);
        krn_note_size(survey, bounds[1]);
    }
    if ((uint64_t)items > KRN_MAX_WORK_ITEMS)
        return KRN_REFUSE("the domain has more than the limit of %" PRIu64 " work-items", KRN_MAX_WORK_ITEMS);
    return KRN_OK;
}

/* On success, `place->size` is the argument's own. */
static int krn_survey_argument(krn_context *ctx, const krn_call *call, int number, krn_place *place) {
    const krn_accessor *accessor = &call->kernel->accessors[number];
    krn_argument *argument = &call->arguments[number];
    argument->elements = 1;
    for (int axis = 0; axis < accessor->axes; axis++) {
        if (argument->shape[axis] < 0)
            return KRN_REFUSE("axis %d of %s has the negative length %" PRId64, axis, accessor->name,
                              argument->shape[axis]);
        argument->elements = krn_clamped(krn_mul(argument->elements, argument->shape[axis]));
    }
    if (argument->size && (*argument->size < 0 || *argument->size > argument->elements))
        return KRN_REFUSE("stack %s has the size %" PRId64 ", but its capacity is %" PRId64, accessor->name,
                          *argument->size, argument->elements);
    const int64_t bytes = krn_clamped(krn_mul(argument->elements, accessor->element_bytes));
    *place = (krn_place){NULL, 0, 0};
    if (!bytes) return KRN_OK;
    if (bytes == INT64_MAX) return KRN_REFUSE("%s is larger than any memory", accessor->name);
    if (!argument->memory) return KRN_REFUSE("%s is NULL, but must have %" PRId64 " bytes", accessor->name, bytes);
    KRN_TRY(krn_locate(ctx, argument->memory, place));
    if (place->size < (uint64_t)bytes)
        return KRN_REFUSE("%s must have %" PRId64 " bytes, but has %" PRIu64, accessor->name, bytes, place->size);
    if (place->offset % (uint64_t)accessor->alignment)
        return KRN_REFUSE("%s is not aligned to %" PRId64 " bytes", accessor->name, accessor->alignment);
    place->size = (uint64_t)bytes;
    return KRN_OK;
}

static int krn_survey_pair(krn_context *ctx, const krn_call *call, const krn_place *places, int earlier, int later,
                           krn_survey *survey) {
    const krn_accessor *first = &call->kernel->accessors[earlier], *second = &call->kernel->accessors[later];
    const krn_place a = places[earlier], b = places[later];
    if (!first->is_written && !second->is_written) return KRN_OK;
    if (a.base != b.base || a.offset >= b.offset + b.size || b.offset >= a.offset + a.size) return KRN_OK;
    const int64_t *shape = call->arguments[earlier].shape;
    const bool is_same = a.offset == b.offset && !memcmp(shape, call->arguments[later].shape, KRN_AXES * sizeof *shape);
    if (!is_same || earlier >= 64 || !(second->may_be >> earlier & 1))
        return KRN_REFUSE("%s and %s overlap in memory, and a work-item may touch what another writes; pass a copy "
                          "of one", first->name, second->name);
    survey->is_aliased = true;
    return KRN_OK;
}

static int krn_survey_call(krn_context *ctx, const krn_call *call, krn_survey *survey) {
    krn_place places[KRN_MOST_POINTERS];
    *survey = (krn_survey){.is_small = true};
    for (const krn_integer *integer = call->integers; integer->name; integer++) {
        if (integer->is_length && integer->value < 0)
            return KRN_REFUSE("%s is a length, but is %" PRId64, integer->name, integer->value);
        krn_note_size(survey, integer->value);
    }
    for (int number = 0; number < call->kernel->accessor_count; number++) {
        KRN_TRY(krn_survey_argument(ctx, call, number, &places[number]));
        krn_note_size(survey, call->arguments[number].elements);
        for (int earlier = 0; earlier < number; earlier++)
            KRN_TRY(krn_survey_pair(ctx, call, places, earlier, number, survey));
    }
    return krn_survey_domain(ctx, call, survey);
}
