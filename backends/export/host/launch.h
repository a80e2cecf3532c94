/* A context's life, and the steps of a launch that all targets share. */

static int krn_ready(krn_context *ctx) { return ctx ? ctx->broken : KRN_BAD_ARGUMENT; }

static int krn_start(krn_context *ctx, void *queue) {
    KRN_TRY(krn_open(ctx, queue));
    return krn_zeroed(ctx, KRN_FAULT_WORDS * sizeof(uint64_t), &ctx->faults);
}

/* Waits, and keeps the earliest fault's report. */
static int krn_collect(krn_context *ctx) {
    uint64_t record[KRN_FAULT_WORDS];
    if (!ctx->log_length) return krn_wait(ctx);
    KRN_TRY(krn_read(ctx, record, ctx->faults, sizeof record));
    ctx->log_length = 0;
    if (!record[KRN_FAULT_OWNER]) return KRN_OK;
    if (!ctx->fault.length) krn_report(ctx, record);
    return krn_zero(ctx, ctx->faults, sizeof record);
}

static int krn_sync(krn_context *ctx) {
    KRN_TRY(krn_ready(ctx));
    KRN_TRY(krn_collect(ctx));
    krn_trim(ctx, KRN_KEPT_BYTES);
    if (!ctx->fault.length) return KRN_OK;
    ctx->fault.length = 0;
    return krn_fail(ctx, KRN_FAULT, "%s", ctx->fault.text);
}

static void krn_finish(krn_context *ctx) {
    if (krn_sync(ctx) == KRN_FAULT) fprintf(stderr, "%s\n", ctx->message.text);
    krn_trim(ctx, 0);
    void *const memories[] = {ctx->faults, ctx->prints, ctx->scratch.memory, ctx->block.memory};
    for (int k = 0; k < KRN_COUNT(memories); k++)
        if (memories[k]) krn_release(ctx, memories[k]);
    if (ctx->device) krn_close(ctx);
}

/* Adds the launch to the log, unless it is there. So a loop that repeats its launches never fills it, and never waits. */
static int krn_log(krn_context *ctx, const krn_call *call, size_t *number) {
    const size_t count = (size_t)call->origin->recalled, bytes = count * sizeof *call->recalled;
    uint64_t hash = (uintptr_t)call->origin * KRN_GOLDEN;
    for (size_t k = 0; k < count; k++) hash = (hash + (uint64_t)call->recalled[k]) * KRN_GOLDEN;
    size_t *recent = &ctx->recent[hash >> (64 - KRN_RECENT_BITS)];
    const krn_logged *known = &ctx->log[*number = *recent];
    if (*number < ctx->log_length && known->origin == call->origin && !memcmp(known->recalled, call->recalled, bytes))
        return KRN_OK;
    if (ctx->log_length == KRN_LOG_LAUNCHES) KRN_TRY(krn_collect(ctx));
    krn_logged *added = &ctx->log[*number = *recent = ctx->log_length++];
    added->origin = call->origin;
    memcpy(added->recalled, call->recalled, bytes);
    return KRN_OK;
}

/* `held` is memory for this launch alone. */
static int krn_point(krn_context *ctx, const krn_call *call, const krn_pointer *wanted, krn_block *held, void **pointer) {
    if (wanted->role == KRN_FAULTS || wanted->role == KRN_PRINTS) {
        if (wanted->role == KRN_PRINTS && !ctx->prints)
            KRN_TRY(krn_zeroed(ctx, KRN_PRINT_WORDS * sizeof(uint64_t), &ctx->prints));
        *pointer = wanted->role == KRN_FAULTS ? ctx->faults : ctx->prints;
        return KRN_OK;
    }
    const krn_buffer *operand = call->operands[wanted->accessor];
    if (wanted->role == KRN_COUNTERS) {
        int64_t counters[KRN_STACK_WORDS] = {[KRN_STACK_CURSOR] = operand->stack->size, [KRN_STACK_REFUSED_AT] = INT64_MAX};
        KRN_TRY(krn_grow(ctx, held, sizeof counters));
        return krn_write(ctx, *pointer = held->memory, counters, sizeof counters);
    }
    if (wanted->role == KRN_HISTORY && operand->bytes) {
        const size_t bytes = (size_t)krn_clamped(krn_mul(operand->bytes / wanted->element_bytes, wanted->history_bytes));
        KRN_TRY(krn_grow(ctx, held, bytes));
        return krn_zero(ctx, *pointer = held->memory, bytes);
    }
    *pointer = operand->bytes ? operand->block.memory : ctx->faults; /* which the kernel will not follow */
    return KRN_OK;
}

static int krn_settle(krn_context *ctx, KRN_LINKED(stack) *stack, void *memory) {
    int64_t counters[KRN_STACK_WORDS];
    KRN_TRY(krn_read(ctx, counters, memory, sizeof counters));
    stack->size = (int64_t)krn_min(counters[KRN_STACK_CURSOR], counters[KRN_STACK_REFUSED_AT]);
    stack->dropped += counters[KRN_STACK_DROPPED];
    return KRN_OK;
}

static int krn_launch_holding(krn_context *ctx, const krn_call *call, krn_block *held) {
    const krn_variant *variant = call->variant;
    void *pointers[KRN_MAX_POINTERS + 1];
    size_t number = 0;
    if (variant->may_fault) KRN_TRY(krn_log(ctx, call, &number));
    call->block[0] = ++ctx->launches * KRN_LOG_LAUNCHES + number; /* the launch id */
    for (int k = 0; k < variant->pointer_count; k++)
        KRN_TRY(krn_point(ctx, call, &variant->pointers[k], &held[k], &pointers[k]));
    KRN_TRY(krn_run(ctx, call, pointers));
    for (int k = 0; k < variant->pointer_count; k++) {
        const krn_pointer *own = &variant->pointers[k];
        if (own->role == KRN_COUNTERS) KRN_TRY(krn_settle(ctx, call->operands[own->accessor]->stack, pointers[k]));
        if (own->role == KRN_PRINTS) KRN_TRY(krn_show_prints(ctx, call->origin->kernel));
    }
    if (KRN_IS_HOST && variant->may_fault) KRN_TRY(krn_collect(ctx));
    return call->origin->note && ctx->fault.length ? KRN_FAULT : KRN_OK;
}

static inline int krn_launch(krn_context *ctx, const krn_call *call) {
    krn_block held[KRN_MAX_POINTERS];
    memset(held, 0, (size_t)call->variant->pointer_count * sizeof *held);
    const int status = krn_launch_holding(ctx, call, held);
    for (int k = 0; k < call->variant->pointer_count; k++)
        if (held[k].memory) krn_give_back(ctx, &held[k]);
    return status;
}
