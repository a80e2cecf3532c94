/* Cuts each phase's axes into tiles and launches blocks of threads for them, as krn does from Python. */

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

typedef struct {
    const krn_call *call;
    const krn_code *code;
    const krn_entry *entry;
    void **pointers;
    int pointer_count;
    int64_t dynamic_bytes;
} krn_dispatch;

/* Each target defines these. */
static krn_limits krn_limits_of(krn_context *ctx);
/* Loads the entry. `resident` blocks keep the device busy. */
static int krn_prepare(krn_context *ctx, const krn_dispatch *dispatch, int64_t *max_blocks, int64_t *resident);
static int krn_enqueue(krn_context *ctx, const krn_dispatch *dispatch, int64_t blocks, krn_grid *grid);

static int krn_bits_for(int64_t count) { return count > 1 ? 64 - __builtin_clzll((uint64_t)count - 1) : 0; }

static int64_t krn_pieces(int64_t count, int64_t size) { return (count - 1) / size + 1; }

typedef struct {
    int64_t first[KRN_GRID_AXES], tiles[KRN_GRID_AXES];
} krn_tiling;

static int krn_launch_tiles(krn_context *ctx, const krn_dispatch *dispatch, krn_tiling tiling, int64_t max_tiles,
                            int64_t max_blocks) {
    const krn_entry *entry = dispatch->entry, *end = dispatch->code->entries + dispatch->code->entry_count;
    int64_t tiles = 1, unused;
    int longest = 0;
    for (int axis = 0; axis < entry->axes; axis++) {
        tiles = krn_size(KRN_MUL, tiles, tiling.tiles[axis]);
        if (tiling.tiles[axis] > tiling.tiles[longest]) longest = axis;
    }
    if (tiles > max_tiles) {
        const int64_t all = tiling.tiles[longest], half = tiling.tiles[longest] = all / 2;
        KRN_TRY(krn_launch_tiles(ctx, dispatch, tiling, max_tiles, max_blocks));
        tiling.first[longest] += half * entry->tile[longest];
        tiling.tiles[longest] = all - half;
        return krn_launch_tiles(ctx, dispatch, tiling, max_tiles, max_blocks);
    }
    krn_grid grid = {.tiles = (uint32_t)tiles};
    for (int axis = 0; axis < entry->axes; axis++) {
        const int shift = krn_bits_for(tiling.tiles[axis]);
        grid.axes[axis].first = tiling.first[axis];
        grid.axes[axis].tiles = (uint32_t)tiling.tiles[axis];
        grid.axes[axis].magic = (uint32_t)((UINT64_C(1) << (32 + shift)) / (uint64_t)tiling.tiles[axis] + 1);
        grid.axes[axis].shift = (uint32_t)shift;
    }
    const int64_t blocks = krn_size(KRN_MIN, krn_pieces(tiles, entry->tiles_in_block), max_blocks);
    KRN_TRY(krn_enqueue(ctx, dispatch, blocks, &grid));
    if (entry + 1 == end || !entry[1].merges || blocks == 1) return KRN_OK;
    krn_dispatch merge = *dispatch;
    merge.entry = entry + 1;
    merge.dynamic_bytes = merge.entry->leading_bytes;
    grid.partials = (uint32_t)blocks;
    KRN_TRY(krn_prepare(ctx, &merge, &unused, &unused));
    return krn_enqueue(ctx, &merge, 1, &grid);
}

static int krn_launch_phase(krn_context *ctx, const krn_dispatch *dispatch) {
    const krn_entry *entry = dispatch->entry;
    int64_t bounds[KRN_GRID_AXES][2], max_blocks = 0, resident = 0;
    krn_tiling tiling = {{0}, {0}};
    dispatch->code->shape(dispatch->call->block, (int)(entry - dispatch->code->entries), bounds);
    for (int axis = 0; axis < entry->axes; axis++) {
        const int64_t begin = bounds[axis][0], end = bounds[axis][1];
        if (begin >= end) return KRN_OK;
        tiling.first[axis] = begin - krn_size(KRN_MOD, begin, entry->alignment[axis]);
        tiling.tiles[axis] = entry->tile[axis] ? krn_pieces(end - tiling.first[axis], entry->tile[axis]) : 1;
    }
    KRN_TRY(krn_prepare(ctx, dispatch, &max_blocks, &resident));
    const int64_t max_tiles = krn_size(KRN_MIN, KRN_MAX_TILES, max_blocks * entry->tiles_in_block);
    if (entry->max_blocks) max_blocks = krn_size(KRN_MIN, entry->max_blocks, resident);
    return krn_launch_tiles(ctx, dispatch, tiling, max_tiles, max_blocks);
}

static int krn_grow(krn_context *ctx, void **memory, size_t *held, size_t bytes) {
    if (*held >= bytes) return KRN_OK;
    if (*memory) krn_release(ctx, *memory);
    *memory = NULL;
    *held = 0;
    KRN_TRY(krn_allocate(ctx, bytes, memory));
    *held = bytes;
    return KRN_OK;
}

static int krn_run(krn_context *ctx, const krn_call *call, const krn_variant *variant, void **pointers) {
    const krn_kernel *kernel = call->kernel;
    const krn_limits limits = krn_limits_of(ctx);
    const krn_code *code = &variant->code[limits.code];
    const krn_entry *end = code->entries + code->entry_count;
    for (const krn_entry *entry = code->entries; entry < end; entry++) {
        const int64_t local_bytes = krn_size(KRN_ADD, entry->local_bytes + entry->leading_bytes, call->dynamic_local_bytes);
        const int64_t threads = krn_size(KRN_MAX, entry->threads, kernel->group_size);
        KRN_TRY(krn_within(ctx, kernel, threads, limits.threads, "work-items in a group"));
        KRN_TRY(krn_within(ctx, kernel, local_bytes, limits.local_bytes, "bytes of local memory"));
    }
    KRN_TRY(krn_within(ctx, kernel, code->parameter_bytes, limits.parameter_bytes, "bytes of arguments"));
    krn_dispatch dispatch = {call, code, code->entries, pointers, variant->pointer_count, 0};
    if (code->has_scratch) {
        const int64_t bytes = krn_size(KRN_MAX, code->shape(call->block, -1, NULL), 1);
        KRN_TRY(krn_grow(ctx, &ctx->scratch, &ctx->scratch_bytes, (size_t)bytes));
        pointers[dispatch.pointer_count++] = ctx->scratch;
    }
    if (code->is_indirect) {
        KRN_TRY(krn_grow(ctx, &ctx->block, &ctx->block_bytes, kernel->block_bytes));
        KRN_TRY(krn_write(ctx, ctx->block, call->block, kernel->block_bytes));
    }
    for (; dispatch.entry < end; dispatch.entry++) {
        dispatch.dynamic_bytes = dispatch.entry->leading_bytes + call->dynamic_local_bytes;
        if (!dispatch.entry->merges) KRN_TRY(krn_launch_phase(ctx, &dispatch));
    }
    return KRN_OK;
}
