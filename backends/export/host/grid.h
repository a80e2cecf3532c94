/* Cuts a domain into tiles and launches a block of threads for each, as krn does from Python. */

typedef struct {
    uint32_t tiles, partials;
    struct {
        int64_t first;
        uint32_t tiles, magic, shift, bits;
    } axes[KRN_AXES];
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
static int krn_prepare(krn_context *ctx, const krn_dispatch *dispatch, int64_t *most_tiles, int64_t *resident);
static int krn_enqueue(krn_context *ctx, const krn_dispatch *dispatch, int64_t blocks, krn_grid *grid);

static int krn_bits_for(int64_t count) { return count > 1 ? 64 - __builtin_clzll((uint64_t)count - 1) : 0; }

static int64_t krn_pieces(int64_t count, int64_t size) { return (count - 1) / size + 1; }

/* Whether there are enough tiles, and they are at least half full. */
static bool krn_suits(const krn_entry *entry, const krn_call *call) {
    int64_t tiles = 1, tile = 1, items = 1;
    for (int axis = 0; axis < call->kernel->axes; axis++) {
        const int64_t extent = call->domain[axis][1] - call->domain[axis][0];
        const int64_t size = entry->items[axis] << entry->bits[axis];
        tiles *= krn_pieces(extent, size);
        tile *= size;
        items *= extent;
    }
    return !entry->least_tiles || (tiles >= entry->least_tiles && krn_size(KRN_MUL, tiles, tile) <= 2 * items);
}

static void krn_shape_tiles(const krn_entry *entry, int axes, const int64_t *positions, int *shape) {
    int left = 0;
    int64_t count = 1;
    for (int axis = 0; axis < axes; axis++) {
        shape[axis] = entry->is_fixed ? entry->bits[axis] : 0;
        left += entry->bits[axis];
        count = krn_size(KRN_MUL, count, positions[axis]);
    }
    if (entry->is_fixed || !axes) return;
    if (entry->is_serial && left > krn_bits_for(count) - KRN_SERIAL_TILES_BITS)
        left = (int)krn_size(KRN_MAX, krn_bits_for(count) - KRN_SERIAL_TILES_BITS, 0);
    const int all = left;
    for (int round = 0; round < 2; round++)
        for (int axis = axes; axis--;) {
            const int64_t most = krn_size(KRN_MIN, round ? all : entry->bits[axis], krn_bits_for(positions[axis]));
            for (; left && shape[axis] < most; left--) shape[axis]++;
        }
    shape[axes - 1] += left;
}

typedef struct {
    int64_t first[KRN_AXES], tiles[KRN_AXES];
    int shape[KRN_AXES];
} krn_tiling;

static int krn_launch_tiles(krn_context *ctx, const krn_dispatch *dispatch, krn_tiling tiling, int64_t most_tiles,
                            int64_t most_blocks) {
    const int axes = dispatch->call->kernel->axes;
    int64_t tiles = 1, unused;
    int longest = 0;
    for (int axis = 0; axis < axes; axis++) {
        tiles = krn_size(KRN_MUL, tiles, tiling.tiles[axis]);
        if (tiling.tiles[axis] > tiling.tiles[longest]) longest = axis;
    }
    if (tiles > most_tiles) {
        const int64_t all = tiling.tiles[longest], half = tiling.tiles[longest] = all / 2;
        KRN_TRY(krn_launch_tiles(ctx, dispatch, tiling, most_tiles, most_blocks));
        tiling.first[longest] += half * dispatch->entry->items[longest] << tiling.shape[longest];
        tiling.tiles[longest] = all - half;
        return krn_launch_tiles(ctx, dispatch, tiling, most_tiles, most_blocks);
    }
    krn_grid grid = {.tiles = (uint32_t)tiles};
    for (int axis = 0; axis < axes; axis++) {
        const int shift = krn_bits_for(tiling.tiles[axis]);
        grid.axes[axis].first = tiling.first[axis];
        grid.axes[axis].tiles = (uint32_t)tiling.tiles[axis];
        grid.axes[axis].magic = (uint32_t)((UINT64_C(1) << (32 + shift)) / (uint64_t)tiling.tiles[axis] + 1);
        grid.axes[axis].shift = (uint32_t)shift;
        grid.axes[axis].bits = (uint32_t)tiling.shape[axis];
    }
    const int64_t blocks = krn_size(KRN_MIN, tiles, most_blocks);
    KRN_TRY(krn_enqueue(ctx, dispatch, blocks, &grid));
    if (!dispatch->code->finish || blocks == 1) return KRN_OK;
    krn_dispatch merge = *dispatch;
    merge.entry = dispatch->code->finish;
    merge.dynamic_bytes = 0;
    grid.partials = (uint32_t)blocks;
    KRN_TRY(krn_prepare(ctx, &merge, &unused, &unused));
    return krn_enqueue(ctx, &merge, 1, &grid);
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
    const krn_entry *entry = code->entries;
    while (entry < code->entries + code->entry_count - 1 && !krn_suits(entry, call)) entry++;
    krn_dispatch dispatch = {call, code, entry, pointers, variant->pointer_count,
                             krn_size(KRN_ADD, entry->leading_bytes, call->dynamic_local_bytes)};
    const int64_t local_bytes = krn_size(KRN_ADD, entry->local_bytes, dispatch.dynamic_bytes);
    const int64_t threads = krn_size(KRN_MAX, entry->threads, kernel->group_size);
    KRN_TRY(krn_within(ctx, kernel, threads, limits.threads, "work-items in a group"));
    KRN_TRY(krn_within(ctx, kernel, local_bytes, limits.local_bytes, "bytes of local memory"));
    KRN_TRY(krn_within(ctx, kernel, code->parameter_bytes, limits.parameter_bytes, "bytes of arguments"));
    if (code->scratch_bytes) {
        KRN_TRY(krn_grow(ctx, &ctx->scratch, &ctx->scratch_bytes, (size_t)code->scratch_bytes));
        pointers[dispatch.pointer_count++] = ctx->scratch;
    }
    if (code->is_indirect) {
        KRN_TRY(krn_grow(ctx, &ctx->block, &ctx->block_bytes, kernel->block_bytes));
        KRN_TRY(krn_write(ctx, ctx->block, call->block, kernel->block_bytes));
    }
    int64_t most_tiles = 0, resident = 0, positions[KRN_AXES] = {0};
    KRN_TRY(krn_prepare(ctx, &dispatch, &most_tiles, &resident));
    krn_tiling tiling = {{0}, {0}, {0}};
    for (int axis = 0; axis < kernel->axes; axis++) {
        const int64_t *bounds = call->domain[axis];
        tiling.first[axis] = bounds[0] - krn_size(KRN_MOD, bounds[0], entry->alignment[axis]);
        positions[axis] = krn_pieces(bounds[1] - tiling.first[axis], entry->items[axis]);
    }
    krn_shape_tiles(entry, kernel->axes, positions, tiling.shape);
    for (int axis = 0; axis < kernel->axes; axis++)
        tiling.tiles[axis] = krn_pieces(positions[axis], INT64_C(1) << tiling.shape[axis]);
    const int64_t most_blocks = entry->most_blocks ? krn_size(KRN_MIN, entry->most_blocks, resident) : most_tiles;
    return krn_launch_tiles(ctx, &dispatch, tiling, most_tiles, most_blocks);
}
