/* A context's life, and the steps of a launch that all targets share. */

static int krn_zeroed(krn_context *ctx, size_t bytes, void **memory) {
    KRN_TRY(krn_allocate(ctx, bytes, memory));
    return krn_zero(ctx, *memory, bytes);
}

static int krn_ready(krn_context *ctx) { return ctx ? ctx->broken : KRN_BAD_ARGUMENT; }

static int krn_start(krn_context *ctx, void *queue) {
    KRN_TRY(krn_open(ctx, queue));
    return krn_zeroed(ctx, KRN_FAULT_WORDS * sizeof(uint64_t), &ctx->faults);
}

/* Waits, and keeps the earliest fault's report. */
static int krn_collect(krn_context *ctx) {
    uint64_t record[KRN_FAULT_WORDS];
    if (!ctx->pending_count) return krn_wait(ctx);
    KRN_TRY(krn_read(ctx, record, ctx->faults, sizeof record));
    ctx->pending_count = 0;
    if (!record[KRN_FAULT_OWNER]) return KRN_OK;
    if (!ctx->fault.length) krn_report(ctx, record);
    return krn_zero(ctx, ctx->faults, sizeof record);
}

static int krn_sync(krn_context *ctx) {
    KRN_TRY(krn_ready(ctx));
    KRN_TRY(krn_collect(ctx));
    if (!ctx->fault.length) return KRN_OK;
    ctx->fault.length = 0;
    return krn_fail(ctx, KRN_FAULT, "%s", ctx->fault.text);
}

static void krn_finish(krn_context *ctx) {
    if (krn_sync(ctx) == KRN_FAULT) fprintf(stderr, "%s\n", ctx->message.text);
    void *const memories[] = {ctx->faults, ctx->prints, ctx->scratch, ctx->block};
    for (int k = 0; k < KRN_COUNT(memories); k++)
        if (memories[k]) krn_release(ctx, memories[k]);
    if (ctx->device) krn_close(ctx);
}

/* The ticket's low bits find the launch's domain again. A time loop reuses its slots, and so never has to wait. */
static int krn_ticket(krn_context *ctx, const krn_call *call, bool may_fault, uint64_t *ticket) {
    int slot = 0;
    if (may_fault) {
        if (ctx->pending_count == KRN_PENDING) KRN_TRY(krn_collect(ctx));
        const krn_launched *known = ctx->pending;
        for (; slot < ctx->pending_count; slot++, known++)
            if (known->kernel == call->kernel && !memcmp(known->domain, call->domain, sizeof call->domain) &&
                !memcmp(known->slopes, call->slopes, sizeof call->slopes))
                break;
        ctx->pending[slot].kernel = call->kernel;
        memcpy(ctx->pending[slot].domain, call->domain, sizeof call->domain);
        memcpy(ctx->pending[slot].slopes, call->slopes, sizeof call->slopes);
        ctx->pending_count += slot == ctx->pending_count;
    }
    *ticket = ++ctx->launches * KRN_PENDING + (uint64_t)slot;
    return KRN_OK;
}

static int krn_point(krn_context *ctx, const krn_call *call, const krn_pointer *wanted, void **pointer) {
    if (wanted->role == KRN_FAULTS || wanted->role == KRN_PRINTS) {
        if (wanted->role == KRN_PRINTS && !ctx->prints)
            KRN_TRY(krn_zeroed(ctx, KRN_PRINT_WORDS * sizeof(uint64_t), &ctx->prints));
        *pointer = wanted->role == KRN_FAULTS ? ctx->faults : ctx->prints;
        return KRN_OK;
    }
    krn_argument *argument = &call->arguments[wanted->accessor];
    if (!argument->elements && wanted->role != KRN_COUNTERS) {
        *pointer = ctx->faults; /* the kernel will not follow it */
    } else if (wanted->role == KRN_DATA) {
        *pointer = argument->memory;
    } else if (wanted->role == KRN_HISTORY) {
        KRN_TRY(krn_zeroed(ctx, (size_t)krn_clamped(krn_mul(argument->elements, wanted->history_bytes)), &argument->history));
        *pointer = argument->history;
    } else {
        int64_t counters[KRN_STACK_WORDS] = {[KRN_STACK_CURSOR] = *argument->size, [KRN_STACK_REFUSED_AT] = INT64_MAX};
        KRN_TRY(krn_allocate(ctx, sizeof counters, &argument->counters));
        KRN_TRY(krn_write(ctx, argument->counters, counters, sizeof counters));
        *pointer = argument->counters;
    }
    return KRN_OK;
}

static int krn_settle(krn_context *ctx, const krn_argument *stack) {
    int64_t counters[KRN_STACK_WORDS];
    KRN_TRY(krn_read(ctx, counters, stack->counters, sizeof counters));
    *stack->size = (int64_t)krn_min(counters[KRN_STACK_CURSOR], counters[KRN_STACK_REFUSED_AT]);
    *stack->dropped += counters[KRN_STACK_DROPPED];
    return KRN_OK;
}

static int krn_launch_variant(krn_context *ctx, const krn_call *call, const krn_variant *variant) {
    const krn_kernel *kernel = call->kernel;
    void *pointers[KRN_MOST_POINTERS + 1];
    uint64_t ticket;
    bool prints = false;
    KRN_TRY(krn_ticket(ctx, call, variant->may_fault, &ticket));
    KRN_PUT(call->block, kernel->ticket_at, ticket);
    memcpy((unsigned char *)call->block + kernel->bounds_at, call->domain, (size_t)kernel->axes * sizeof *call->domain);
    for (int k = 0; k < variant->pointer_count; k++) {
        KRN_TRY(krn_point(ctx, call, &variant->pointers[k], &pointers[k]));
        prints |= variant->pointers[k].role == KRN_PRINTS;
    }
    KRN_TRY(krn_run(ctx, call, variant, pointers));
    for (int k = 0; k < kernel->accessor_count; k++)
        if (call->arguments[k].counters) KRN_TRY(krn_settle(ctx, &call->arguments[k]));
    return prints ? krn_show_prints(ctx, kernel) : KRN_OK;
}

static int krn_launch(krn_context *ctx, const krn_call *call) {
    krn_survey survey;
    KRN_TRY(krn_survey_call(ctx, call, &survey));
    if (survey.is_empty) return KRN_OK;
    const krn_variant *variant = call->kernel->variants;
    while (variant->is_small > survey.is_small || variant->is_aliased < survey.is_aliased) variant++;
    const int status = krn_launch_variant(ctx, call, variant);
    for (int k = 0; k < call->kernel->accessor_count; k++) {
        if (call->arguments[k].counters) krn_release(ctx, call->arguments[k].counters);
        if (call->arguments[k].history) krn_release(ctx, call->arguments[k].history);
    }
    return status;
}
