/* CUDA's current device. It must be the current one in every call. */

#include <cuda_runtime_api.h>

extern const void *const KRN_LINKED(krn_functions)[], *const KRN_LINKED(krn_build_symbol);

/* The compute capabilities that each further code of a variant is for, and the builds that hold it. See cards.py. */
static const struct {
    int first, last, first_build, last_build;
} krn_cards[] = {KRN_CARDS};

struct krn_device {
    cudaStream_t stream;
    int threads, local_bytes, processors;
    int code, missed_capability; /* the latter if the card has matrix units that the build cannot use */
    struct {
        int resident_blocks; /* 0 until loaded */
        int64_t dynamic_bytes;
    } entries[KRN_ENTRIES];
};

static int krn_cuda(krn_context *ctx, cudaError_t error) {
    if (error == cudaSuccess) return KRN_OK;
    cudaGetLastError(); /* or the program would find it there again */
    return krn_fail(ctx, KRN_DEVICE_ERROR, "%s: %s", ctx->device_name, cudaGetErrorString(error));
}
#define KRN_CUDA(call) KRN_TRY(krn_cuda(ctx, call))

static int krn_choose_code(krn_context *ctx, int ordinal) {
    int major, minor, build;
    KRN_CUDA(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, ordinal));
    KRN_CUDA(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, ordinal));
    KRN_CUDA(cudaMemcpyFromSymbolAsync(&build, KRN_LINKED(krn_build_symbol), sizeof build, 0, cudaMemcpyDeviceToHost,
                                       ctx->device->stream));
    KRN_TRY(krn_wait(ctx));
    const int capability = 100 * major + 10 * minor;
    for (int k = 0; k < KRN_COUNT(krn_cards); k++) {
        if (capability < krn_cards[k].first || capability > krn_cards[k].last) continue;
        if (krn_cards[k].first_build <= build && build <= krn_cards[k].last_build) ctx->device->code = 1 + k;
        ctx->device->missed_capability = ctx->device->code ? 0 : capability;
    }
    return KRN_OK;
}

static int krn_open(krn_context *ctx, void *queue) {
    int ordinal;
    strcpy(ctx->device_name, "cuda");
    KRN_CUDA(cudaGetDevice(&ordinal));
    snprintf(ctx->device_name, sizeof ctx->device_name, "cuda:%d", ordinal);
    struct krn_device *device = ctx->device = calloc(1, sizeof *device);
    if (!device) return krn_no_room(ctx, sizeof *device);
    device->stream = queue;
    KRN_CUDA(cudaDeviceGetAttribute(&device->threads, cudaDevAttrMaxThreadsPerBlock, ordinal));
    KRN_CUDA(cudaDeviceGetAttribute(&device->local_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, ordinal));
    KRN_CUDA(cudaDeviceGetAttribute(&device->processors, cudaDevAttrMultiProcessorCount, ordinal));
    return krn_choose_code(ctx, ordinal);
}

static void krn_close(krn_context *ctx) { free(ctx->device); }

static void *krn_queue(krn_context *ctx) { return ctx->device->stream; }

static int krn_allocate(krn_context *ctx, size_t bytes, void **memory) {
    const cudaError_t error = cudaMalloc(memory, bytes);
    const int status = krn_cuda(ctx, error);
    return error == cudaErrorMemoryAllocation ? krn_no_room(ctx, bytes) : status;
}

static inline krn_wide krn_free_bytes(krn_context *ctx) {
    size_t free_bytes = 0, total = 0;
    if (cudaMemGetInfo(&free_bytes, &total) != cudaSuccess) return cudaGetLastError(), 0;
    for (int k = 0; k < ctx->spare_count; k++) free_bytes += ctx->spares[k].room;
    return free_bytes;
}

/* The arguments are on the device already. */
static inline krn_wide krn_absent_bytes(const krn_buffer *buffers, int count) { return (void)buffers, (void)count, 0; }

static void krn_release(krn_context *ctx, void *memory) {
    cudaStreamSynchronize(ctx->device->stream);
    cudaFree(memory);
}

static int krn_locate(krn_context *ctx, void *memory, krn_place *place) {
    *place = (krn_place){NULL, (uintptr_t)memory, UINT64_MAX};
    return (void)ctx, KRN_OK;
}

static int krn_send(krn_context *ctx, void *memory, const void *data, size_t bytes) {
    return krn_cuda(ctx, cudaMemcpyAsync(memory, data, bytes, cudaMemcpyDefault, ctx->device->stream));
}

static int krn_copy(krn_context *ctx, void *to, size_t to_offset, void *from, size_t from_offset, size_t bytes) {
    return krn_send(ctx, (char *)to + to_offset, (char *)from + from_offset, bytes);
}

static int krn_write(krn_context *ctx, void *memory, const void *data, size_t bytes) {
    KRN_TRY(krn_send(ctx, memory, data, bytes));
    return krn_wait(ctx);
}

static int krn_read(krn_context *ctx, void *data, void *memory, size_t bytes) {
    return krn_write(ctx, data, memory, bytes);
}

static int krn_zero(krn_context *ctx, void *memory, size_t bytes) {
    return krn_cuda(ctx, cudaMemsetAsync(memory, 0, bytes, ctx->device->stream));
}

static int krn_wait(krn_context *ctx) { return krn_cuda(ctx, cudaStreamSynchronize(ctx->device->stream)); }

static krn_limits krn_limits_of(krn_context *ctx) {
    return (krn_limits){ctx->device->threads, ctx->device->local_bytes, 4096, ctx->device->code};
}

static int krn_prepare(krn_context *ctx, const krn_dispatch *dispatch, int number, int64_t *resident) {
    const krn_entry *entry = &dispatch->code->entries[number];
    const void *function = KRN_LINKED(krn_functions)[entry->number];
    struct krn_device *device = ctx->device;
    if (dispatch->code->needs_units && device->missed_capability)
        return krn_fail(ctx, KRN_MISMATCH, "kernel %s multiplies halves on the matrix units of %s, but the library was "
                        "compiled for an older card; give nvcc -arch=sm_%d%s, or set KRN_CUDA_ARCHITECTURES in CMake",
                        dispatch->call->origin->kernel->name, ctx->device_name, device->missed_capability / 10,
                        device->missed_capability == 900 ? "a" : "");
    int *blocks = &device->entries[entry->number].resident_blocks;
    if (!*blocks && entry->has_dynamic_memory) {
        struct cudaFuncAttributes attributes;
        KRN_CUDA(cudaFuncGetAttributes(&attributes, function));
        const int most = device->local_bytes - (int)attributes.sharedSizeBytes;
        KRN_CUDA(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
    }
    if (!*blocks || device->entries[entry->number].dynamic_bytes != krn_dynamic_bytes(dispatch, entry)) {
        const size_t bytes = (size_t)krn_dynamic_bytes(dispatch, entry);
        KRN_CUDA(cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, (int)entry->threads, bytes));
        device->entries[entry->number].dynamic_bytes = krn_dynamic_bytes(dispatch, entry);
    }
    *resident = (int64_t)krn_max(*blocks, 1) * device->processors;
    return KRN_OK;
}

static int krn_enqueue(krn_context *ctx, const krn_dispatch *dispatch, const krn_entry *entry, int64_t blocks,
                       krn_grid *grid) {
    void *arguments[KRN_MAX_POINTERS + 3] = {dispatch->code->is_indirect ? (void *)&ctx->block.memory : dispatch->call->block};
    for (int k = 0; k < dispatch->pointer_count; k++) arguments[1 + k] = &dispatch->pointers[k];
    arguments[1 + dispatch->pointer_count] = grid;
    const dim3 all = {(unsigned)blocks, 1, 1}, each = {(unsigned)entry->threads, 1, 1};
    return krn_cuda(ctx, cudaLaunchKernel(KRN_LINKED(krn_functions)[entry->number], all, each, arguments,
                                          (size_t)krn_dynamic_bytes(dispatch, entry), ctx->device->stream));
}
