/* The library's own memory. Work runs in order, so a block that has been given back can be taken again without a wait. */

#define KRN_KEPT_BYTES ((size_t)64 << 20) /* of spare blocks, after a sync */

static krn_block krn_take_spare(krn_context *ctx, int number) {
    const krn_block block = ctx->spares[number];
    ctx->spares[number] = ctx->spares[--ctx->spare_count];
    return block;
}

static void krn_trim(krn_context *ctx, size_t kept_bytes) {
    for (int k = ctx->spare_count; k--;) {
        if (ctx->spares[k].room <= kept_bytes) kept_bytes -= ctx->spares[k].room;
        else krn_release(ctx, krn_take_spare(ctx, k).memory);
    }
}

static int krn_obtain(krn_context *ctx, size_t bytes, void **memory) {
    const int status = krn_allocate(ctx, bytes, memory);
    if (status == KRN_OK || !ctx->spare_count) return status;
    krn_trim(ctx, 0);
    return krn_allocate(ctx, bytes, memory);
}

static void krn_give_back(krn_context *ctx, krn_block *block) {
    if (block->memory && ctx->spare_count < KRN_SPARES) ctx->spares[ctx->spare_count++] = *block;
    else if (block->memory) krn_release(ctx, block->memory);
    *block = (krn_block){NULL, 0};
}

/* Gives a block room for so many bytes, with undefined contents. */
static int krn_grow(krn_context *ctx, krn_block *block, size_t bytes) {
    int fitting = -1, smaller = -1;
    if (block->room >= bytes) return KRN_OK;
    krn_give_back(ctx, block);
    for (int k = 0; k < ctx->spare_count; k++) {
        const size_t room = ctx->spares[k].room;
        if (room >= bytes && (fitting < 0 || room < ctx->spares[fitting].room)) fitting = k;
        if (room < bytes && (smaller < 0 || room > ctx->spares[smaller].room)) smaller = k;
    }
    if (fitting >= 0) return *block = krn_take_spare(ctx, fitting), KRN_OK;
    /* The new block replaces a spare one, so there are never more than have been in use at once. Sizes go in steps of
       at most an eighth, so one that grows with each turn of a loop seldom gets here. */
    if (smaller >= 0) krn_release(ctx, krn_take_spare(ctx, smaller).memory);
    const size_t step = (size_t)1 << krn_max(krn_bit_length(bytes) - 4, 8), room = (bytes + step - 1) / step * step;
    void *memory = NULL;
    KRN_TRY(krn_obtain(ctx, room, &memory));
    *block = (krn_block){memory, room};
    return KRN_OK;
}

static int krn_zeroed(krn_context *ctx, size_t bytes, void **memory) {
    KRN_TRY(krn_obtain(ctx, bytes, memory));
    return krn_zero(ctx, *memory, bytes);
}
