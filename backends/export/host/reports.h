/* Turns the words that kernels leave behind into the text that Python shows. */

static void krn_append_integer(krn_text *to, char type, uint64_t bits) {
    if (type == 'u') krn_append(to, "%" PRIu64, bits);
    else krn_append(to, "%" PRId64, (int64_t)bits);
}

/* `types` is NULL for all signed. */
static void krn_append_integers(krn_text *to, const char *types, const uint64_t *values, int count) {
    for (int k = 0; k < count; k++) {
        if (k) krn_append(to, ", ");
        krn_append_integer(to, types ? types[k] : 'i', values[k]);
    }
}

static void krn_append_tuple(krn_text *to, const uint64_t *values, int count) {
    krn_append(to, "(");
    krn_append_integers(to, NULL, values, count);
    krn_append(to, count == 1 ? ",)" : ")");
}

static void krn_append_item(krn_text *to, const krn_launched *launch, uint64_t number) {
    uint64_t item[KRN_AXES] = {0};
    for (int axis = launch->kernel->axes; axis--;) {
        const uint64_t begin = (uint64_t)launch->domain[axis][0], extent = (uint64_t)launch->domain[axis][1] - begin;
        item[axis] = begin + number % extent;
        number /= extent;
    }
    for (int axis = launch->kernel->axes; axis--;)
        for (int earlier = 0; earlier < axis; earlier++)
            item[axis] += (uint64_t)launch->slopes[axis][earlier] * item[earlier];
    krn_append(to, "work-item ");
    krn_append_tuple(to, item, launch->kernel->axes);
}

static void krn_append_element(krn_text *to, const krn_site *site, const uint64_t *evidence) {
    krn_append(to, site->axes ? "%s[" : "%s", site->name);
    krn_append_integers(to, site->evidence, evidence, site->axes);
    if (site->is_slice) {
        krn_append(to, "..");
        krn_append_integer(to, site->evidence[2 * site->axes], evidence[2 * site->axes]);
    }
    if (site->axes) krn_append(to, "]");
}

static void krn_append_outside(krn_text *to, const krn_site *site, const uint64_t *index) {
    const int axes = site->axes;
    const uint64_t *shape = index + axes;
    krn_append(to, ", but %s has shape ", site->name);
    krn_append_tuple(to, shape, axes);
    krn_append(to, "\n%s", site->excerpt);
    for (int axis = 0; axis < axes - site->is_slice; axis++) {
        if (index[axis] < shape[axis]) continue;
        krn_append(to, " axis %d: ", axis);
        krn_append_integer(to, site->evidence[axis], index[axis]);
        krn_append(to, " is not in 0..%" PRIu64, shape[axis]);
        return;
    }
    if (!site->is_slice) return;
    if ((int64_t)index[2 * axes] < (int64_t)index[axes - 1]) krn_append(to, " it ends before it begins");
    else krn_append(to, " it is not within 0..%" PRIu64, shape[axes - 1]);
}

static void krn_append_race(krn_text *to, const krn_launched *launch, const krn_site *site, const uint64_t *evidence,
                         uint64_t item) {
    const uint64_t other_item = evidence[2 * site->axes];
    const krn_site *other = &launch->kernel->sites[evidence[2 * site->axes + 1]];
    krn_append(to, "has a race on ");
    krn_append_element(to, site, evidence);
    krn_append(to, ": ");
    krn_append_item(to, launch, item);
    krn_append(to, " %s it and ", site->did);
    krn_append_item(to, launch, other_item);
    krn_append(to, " %s it\n%s nothing orders this with the access below\n%s ", other->did, site->excerpt, other->excerpt);
    krn_append_item(to, launch, other_item);
    krn_append(to, " %s it here", other->did);
}

static void krn_report(krn_context *ctx, const uint64_t *record) {
    const krn_launched *launch = &ctx->pending[record[KRN_FAULT_OWNER] % KRN_PENDING];
    const uint64_t *pieces = record + KRN_FAULT_PIECES, others = record[KRN_FAULT_COUNT] - 1;
    const uint64_t item = KRN_MAX_WORK_ITEMS - (pieces[0] << 1 >> (KRN_PIECE_BITS + 1));
    const int per_value = 64 / KRN_PIECE_BITS;
    uint64_t values[1 + KRN_MAX_EVIDENCE] = {0};
    for (int k = 0; k < KRN_COUNT(values) * per_value; k++)
        values[k / per_value] |= pieces[k] % (1u << KRN_PIECE_BITS) << (k % per_value * KRN_PIECE_BITS);
    const krn_site *site = &launch->kernel->sites[values[0]];
    const uint64_t *evidence = values + 1;

    krn_text *to = &ctx->fault;
    krn_append(to, "fault[%s]: kernel %s ", site->kind, launch->kernel->name);
    if (!strcmp(site->kind, "race")) {
        krn_append_race(to, launch, site, evidence, item);
    } else if (!strcmp(site->kind, "division-by-zero")) {
        krn_append(to, "divided an integer by zero\n%s the divisor is 0", site->excerpt);
    } else if (!strcmp(site->kind, "assert")) {
        krn_append(to, "failed an assert%s%s\n%s this is false", *site->message ? ": " : "", site->message, site->excerpt);
    } else if (!strcmp(site->kind, "stack-full")) {
        krn_append(to, "pushed onto %s, which is full at %" PRIu64 " items\n%s nothing tests whether this fitted", site->name,
                evidence[0], site->excerpt);
    } else {
        krn_append(to, "%s ", site->is_slice ? "took the span" : site->did);
        krn_append_element(to, site, evidence);
        if (!strcmp(site->kind, "out-of-bounds"))
            krn_append_outside(to, site, evidence);
        else if (!strcmp(site->kind, "outside-window"))
            krn_append(to, ", which is outside this work-item's window\n%s not in the window declared for %s",
                    site->excerpt, site->name);
        else
            krn_append(to, ", which has never been written\n%s nothing has written this element", site->excerpt);
    }
    krn_append(to, "\n%*s = ", site->gutter, "");
    krn_append_item(to, launch, item);
    krn_append(to, " on rank 0, %s", ctx->device_name);
    if (others) krn_append(to, "; %" PRIu64 " more work-item%s faulted", others, others > 1 ? "s" : "");
}
