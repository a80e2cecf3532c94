/* Launches blocks of threads, for the grids that a kernel's `dispatch` lays out. */

typedef struct {
    uint32_t tiles, partials;
    struct {
        int64_t first;
        uint32_t tiles, magic, shift;
    } axes[KRN_GRID_AXES];
} krn_grid;

typedef struct {
    int64_t threads, local_bytes, parameter_bytes;
    int code; /* which of a variant's suits the device */
} krn_limits;

struct krn_dispatch {
    const krn_call *call;
    const krn_code *code;
    void **pointers;
    int pointer_count;
};

/* Each target defines these. */
static krn_limits krn_limits_of(krn_context *ctx);
/* Loads an entry. `resident` blocks keep the device busy. */
static int krn_prepare(krn_context *ctx, const krn_dispatch *dispatch, int number, int64_t *resident);
static int krn_enqueue(krn_context *ctx, const krn_dispatch *dispatch, const krn_entry *entry, int64_t blocks,
                       krn_grid *grid);

static int64_t krn_dynamic_bytes(const krn_dispatch *dispatch, const krn_entry *entry) {
    return krn_clamped(krn_add(entry->leading_bytes, entry->merges ? 0 : dispatch->call->dynamic_local_bytes));
}

static inline int krn_launch_entry(krn_context *ctx, const krn_dispatch *dispatch, int number, krn_wide blocks,
                                   const krn_wide *fields) {
    const krn_entry *entry = &dispatch->code->entries[number];
    krn_grid grid = {.tiles = (uint32_t)fields[0], .partials = (uint32_t)fields[1]};
    int64_t resident;
    for (int axis = 0; axis < entry->axes; axis++) {
        const krn_wide *own = fields + 2 + 4 * axis;
        grid.axes[axis].first = (int64_t)own[0];
        grid.axes[axis].tiles = (uint32_t)own[1];
        grid.axes[axis].magic = (uint32_t)own[2];
        grid.axes[axis].shift = (uint32_t)own[3];
    }
    KRN_TRY(krn_prepare(ctx, dispatch, number, &resident));
    return krn_enqueue(ctx, dispatch, entry, (int64_t)blocks, &grid);
}

static inline int krn_add_scratch(krn_context *ctx, krn_dispatch *dispatch, krn_wide bytes) {
    KRN_TRY(krn_grow(ctx, &ctx->scratch, (size_t)krn_clamped(krn_max(bytes, 1))));
    dispatch->pointers[dispatch->pointer_count++] = ctx->scratch.memory;
    return KRN_OK;
}

static int krn_run(krn_context *ctx, const krn_call *call, void **pointers) {
    const krn_kernel *kernel = call->origin->kernel;
    const krn_limits limits = krn_limits_of(ctx);
    const krn_code *code = &call->variant->code[call->variant->code[limits.code].dispatch ? limits.code : 0];
    krn_dispatch dispatch = {call, code, pointers, call->variant->pointer_count};
    for (const krn_entry *entry = code->entries; entry < code->entries + code->entry_count; entry++) {
        const krn_wide local_bytes = krn_add(entry->local_bytes, krn_dynamic_bytes(&dispatch, entry));
        KRN_TRY(krn_within(ctx, kernel, krn_max(entry->threads, kernel->group_size), limits.threads, "work-items in a group"));
        KRN_TRY(krn_within(ctx, kernel, local_bytes, limits.local_bytes, "bytes of local memory for each group"));
    }
    KRN_TRY(krn_within(ctx, kernel, code->parameter_bytes, limits.parameter_bytes, "bytes of arguments"));
    if (code->is_indirect) {
        KRN_TRY(krn_grow(ctx, &ctx->block, call->block_bytes));
        KRN_TRY(krn_write(ctx, ctx->block.memory, call->block, call->block_bytes));
    }
    return code->dispatch(ctx, &dispatch);
}
