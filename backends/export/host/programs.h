/* The steps of a program between its launches. KRN_FAULT ends its body, and the report waits for the next sync. */

#define KRN_BOUNCE_BYTES ((size_t)4 << 20)

static inline int krn_fault(krn_context *ctx, const char *const *pieces, const krn_wide *values) {
    if (ctx->log_length) KRN_TRY(krn_collect(ctx));
    if (!ctx->fault.length) krn_append_between(&ctx->fault, pieces, values);
    return KRN_FAULT;
}

static inline int krn_fetch(krn_context *ctx, const krn_buffer *cell, int type, krn_wide *value) {
    uint64_t bits = 0;
    KRN_TRY(krn_read(ctx, &bits, cell->block.memory, cell->bytes));
    if (ctx->log_length) KRN_TRY(krn_collect(ctx));
    *value = type == KRN_BOOL ? bits != 0 : krn_typed(KRN_CAST, type, bits, 0);
    return ctx->fault.length ? KRN_FAULT : KRN_OK;
}

/* After a swap, a temporary may hold a parameter's memory. It keeps that for as long as it is large enough. */
static inline int krn_reserve(krn_context *ctx, krn_buffer *buffer, krn_wide bytes) {
    buffer->bytes = (size_t)krn_clamped(krn_max(bytes, 0));
    if (buffer->home && buffer->block.room < buffer->bytes) buffer->block = (krn_block){NULL, 0}, buffer->home = 0;
    return krn_grow(ctx, &buffer->block, buffer->bytes);
}

static inline void krn_free(krn_context *ctx, krn_buffer *buffer) {
    if (!buffer->home) krn_give_back(ctx, &buffer->block);
}

static inline void krn_swap(krn_buffer *first, krn_buffer *second) {
    const krn_buffer held = *first;
    *first = *second;
    *second = held;
}

/* `element` is constant, or NULL for zeros. */
static inline int krn_fill(krn_context *ctx, const krn_buffer *buffer, const void *element, size_t element_bytes) {
    void *memory = buffer->block.memory;
    if (!buffer->bytes) return KRN_OK;
    if (!element) return krn_zero(ctx, memory, buffer->bytes);
    KRN_TRY(krn_send(ctx, memory, element, element_bytes));
    for (size_t done = element_bytes; done < buffer->bytes; done *= 2)
        KRN_TRY(krn_copy(ctx, memory, done, memory, 0, (size_t)krn_min(done, buffer->bytes - done)));
    return KRN_OK;
}

/* Trades the memory of two buffers of one size, and lets each keep its contents. */
static inline int krn_exchange(krn_context *ctx, krn_buffer *first, krn_buffer *second, krn_block *bounce) {
    KRN_TRY(krn_grow(ctx, bounce, (size_t)krn_min(first->bytes, KRN_BOUNCE_BYTES)));
    for (size_t at = 0; at < first->bytes; at += KRN_BOUNCE_BYTES) {
        const size_t bytes = (size_t)krn_min(first->bytes - at, KRN_BOUNCE_BYTES);
        KRN_TRY(krn_copy(ctx, bounce->memory, 0, first->block.memory, at, bytes));
        KRN_TRY(krn_copy(ctx, first->block.memory, at, second->block.memory, at, bytes));
        KRN_TRY(krn_copy(ctx, second->block.memory, at, bounce->memory, 0, bytes));
    }
    krn_swap(first, second);
    return KRN_OK;
}

/* Moves each parameter's contents into the memory that the caller gave for it. */
static inline int krn_restore(krn_context *ctx, const krn_given *given, int count, krn_buffer *buffers, krn_block *bounce) {
    for (;;) {
        krn_buffer *away = NULL, *holder = NULL;
        /* First any whose memory no other parameter holds. Then only cycles are left, each of one size. */
        for (int k = 0; k < count && (!away || holder); k++) {
            if (buffers[k].home == 1 + k || !buffers[k].bytes) continue;
            away = &buffers[k];
            holder = NULL;
            for (int other = 0; other < count; other++)
                if (buffers[other].home == 1 + k && buffers[other].bytes) holder = &buffers[other];
        }
        if (!away) return KRN_OK;
        if (holder) {
            KRN_TRY(krn_exchange(ctx, away, holder, bounce));
            continue;
        }
        const int number = (int)(away - buffers);
        KRN_TRY(krn_copy(ctx, given[number].memory, 0, away->block.memory, 0, away->bytes));
        krn_free(ctx, away);
        away->block = (krn_block){given[number].memory, away->bytes};
        away->home = 1 + number;
    }
}

/* On every path out of a body. The parameters come first in `buffers`. */
static inline int krn_end_program(krn_context *ctx, int status, const krn_given *given, int parameters,
                                  krn_buffer *buffers, int count) {
    krn_block bounce = {NULL, 0};
    for (int k = parameters; k < count; k++) krn_free(ctx, &buffers[k]);
    const int restored = krn_restore(ctx, given, parameters, buffers, &bounce);
    for (int k = 0; k < parameters; k++) krn_free(ctx, &buffers[k]);
    krn_give_back(ctx, &bounce);
    /* A launch has passed a limit of the device, but others may have run. */
    if (status == KRN_BAD_ARGUMENT) return KRN_DEVICE_ERROR;
    return status == KRN_OK || status == KRN_FAULT ? restored : status;
}
