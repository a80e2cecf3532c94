/* An OpenCL queue's device. Each program is built at its first launch. */

#define KRN_MOST_DEVICES 64

struct krn_device {
    void *device, *context, *queue;
    uint64_t local_bytes, float_config;
    size_t threads, parameter_bytes;
    uint32_t processors;
    bool is_gpu;
    void *programs[KRN_CODES], *kernels[KRN_ENTRIES];
};

static int krn_opencl(krn_context *ctx, int32_t error, const char *call) {
    if (!error) return KRN_OK;
    const int length = (int)strcspn(call, "(");
    return krn_fail(ctx, KRN_DEVICE_ERROR, "%s: %.*s failed with error %d", ctx->device_name, length, call, (int)error);
}
#define KRN_CL(call) KRN_TRY(krn_opencl(ctx, call, #call))
#define KRN_ASK(function, object, name, value) KRN_CL(function(object, name, sizeof(value), &(value), NULL))

/* Oclgrind claims every type. */
static bool krn_is_gpu(void *device) {
    uint64_t type = 0;
    clGetDeviceInfo(device, CL_DEVICE_TYPE, sizeof type, &type, NULL);
    return (type & (CL_DEVICE_TYPE_GPU | CL_DEVICE_TYPE_CPU)) == CL_DEVICE_TYPE_GPU;
}

/* GPUs come first. */
static int krn_list_devices(void **devices) {
    void *platforms[KRN_MOST_DEVICES], *own[KRN_MOST_DEVICES];
    uint32_t platform_count = 0, own_count;
    int count = 0;
    if (clGetPlatformIDs(KRN_MOST_DEVICES, platforms, &platform_count)) return 0;
    for (int gpus = 1; gpus >= 0; gpus--)
        for (uint32_t p = 0; p < platform_count && p < KRN_MOST_DEVICES; p++) {
            if (clGetDeviceIDs(platforms[p], UINT32_MAX, KRN_MOST_DEVICES, own, &own_count)) continue;
            for (uint32_t k = 0; k < own_count && k < KRN_MOST_DEVICES && count < KRN_MOST_DEVICES; k++)
                if (krn_is_gpu(own[k]) == gpus) devices[count++] = own[k];
        }
    return count;
}

static int krn_open(krn_context *ctx, void *queue) {
    void *devices[KRN_MOST_DEVICES];
    const int count = krn_list_devices(devices);
    int32_t error;
    uint64_t properties;
    strcpy(ctx->device_name, "opencl");
    struct krn_device *own = ctx->device = calloc(1, sizeof *own);
    if (!own) return krn_no_room(ctx, sizeof *own);
    if (queue) {
        KRN_CL(clRetainCommandQueue(queue));
        own->queue = queue;
    } else {
        if (!count)
            return krn_fail(ctx, KRN_DEVICE_ERROR, "there is no OpenCL device: install your GPU's OpenCL driver, or PoCL");
        void *context = clCreateContext(NULL, 1, devices, NULL, NULL, &error);
        KRN_TRY(krn_opencl(ctx, error, "clCreateContext"));
        own->queue = clCreateCommandQueue(context, devices[0], 0, &error);
        clReleaseContext(context); /* the queue keeps it */
        KRN_TRY(krn_opencl(ctx, error, "clCreateCommandQueue"));
    }
    KRN_ASK(clGetCommandQueueInfo, own->queue, CL_QUEUE_PROPERTIES, properties);
    if (properties & CL_QUEUE_OUT_OF_ORDER) return krn_fail(ctx, KRN_BAD_ARGUMENT, "the queue must run its work in order");
    KRN_ASK(clGetCommandQueueInfo, own->queue, CL_QUEUE_CONTEXT, own->context);
    KRN_ASK(clGetCommandQueueInfo, own->queue, CL_QUEUE_DEVICE, own->device);
    KRN_ASK(clGetDeviceInfo, own->device, CL_DEVICE_LOCAL_MEM_SIZE, own->local_bytes);
    KRN_ASK(clGetDeviceInfo, own->device, CL_DEVICE_SINGLE_FP_CONFIG, own->float_config);
    KRN_ASK(clGetDeviceInfo, own->device, CL_DEVICE_MAX_WORK_GROUP_SIZE, own->threads);
    KRN_ASK(clGetDeviceInfo, own->device, CL_DEVICE_MAX_PARAMETER_SIZE, own->parameter_bytes);
    KRN_ASK(clGetDeviceInfo, own->device, CL_DEVICE_MAX_COMPUTE_UNITS, own->processors);
    own->is_gpu = krn_is_gpu(own->device);
    for (int k = 0; k < count; k++)
        if (devices[k] == own->device) snprintf(ctx->device_name, sizeof ctx->device_name, "opencl:%d", k);
    return KRN_OK;
}

static void krn_close(krn_context *ctx) {
    struct krn_device *own = ctx->device;
    if (own->queue) clFinish(own->queue);
    for (int k = 0; k < KRN_ENTRIES; k++)
        if (own->kernels[k]) clReleaseKernel(own->kernels[k]);
    for (int k = 0; k < KRN_CODES; k++)
        if (own->programs[k]) clReleaseProgram(own->programs[k]);
    if (own->queue) clReleaseCommandQueue(own->queue);
    free(own);
}

static void *krn_queue(krn_context *ctx) { return ctx->device->queue; }

static int krn_allocate(krn_context *ctx, size_t bytes, void **memory) {
    *memory = clCreateBuffer(ctx->device->context, CL_MEM_READ_WRITE, bytes, NULL, NULL);
    return *memory ? KRN_OK : krn_no_room(ctx, bytes);
}

/* OpenCL does not tell. */
static inline krn_wide krn_free_bytes(krn_context *ctx) { return (void)ctx, 0; }

/* The arguments are on the device already. */
static inline krn_wide krn_absent_bytes(const krn_buffer *buffers, int count) { return (void)buffers, (void)count, 0; }

static void krn_release(krn_context *ctx, void *memory) { (void)ctx, clReleaseMemObject(memory); }

static int krn_locate(krn_context *ctx, void *memory, krn_place *place) {
    void *parent;
    size_t offset, size;
    KRN_ASK(clGetMemObjectInfo, memory, CL_MEM_ASSOCIATED_MEMOBJECT, parent);
    KRN_ASK(clGetMemObjectInfo, memory, CL_MEM_OFFSET, offset);
    KRN_ASK(clGetMemObjectInfo, memory, CL_MEM_SIZE, size);
    *place = (krn_place){parent ? parent : memory, offset, size};
    return KRN_OK;
}

static int krn_write(krn_context *ctx, void *memory, const void *data, size_t bytes) {
    KRN_CL(clEnqueueWriteBuffer(ctx->device->queue, memory, 1, 0, bytes, data, 0, NULL, NULL));
    return KRN_OK;
}

static int krn_read(krn_context *ctx, void *data, void *memory, size_t bytes) {
    KRN_CL(clEnqueueReadBuffer(ctx->device->queue, memory, 1, 0, bytes, data, 0, NULL, NULL));
    return KRN_OK;
}

static int krn_send(krn_context *ctx, void *memory, const void *data, size_t bytes) {
    KRN_CL(clEnqueueWriteBuffer(ctx->device->queue, memory, 0, 0, bytes, data, 0, NULL, NULL));
    return KRN_OK;
}

static int krn_copy(krn_context *ctx, void *to, size_t to_offset, void *from, size_t from_offset, size_t bytes) {
    KRN_CL(clEnqueueCopyBuffer(ctx->device->queue, from, to, from_offset, to_offset, bytes, 0, NULL, NULL));
    return KRN_OK;
}

static int krn_zero(krn_context *ctx, void *memory, size_t bytes) {
    static const unsigned char zero = 0;
    KRN_CL(clEnqueueFillBuffer(ctx->device->queue, memory, &zero, 1, 0, bytes, 0, NULL, NULL));
    return KRN_OK;
}

static int krn_wait(krn_context *ctx) { return krn_opencl(ctx, clFinish(ctx->device->queue), "clFinish"); }

static krn_limits krn_limits_of(krn_context *ctx) {
    const struct krn_device *own = ctx->device;
    return (krn_limits){(int64_t)own->threads, (int64_t)own->local_bytes, (int64_t)own->parameter_bytes, !own->is_gpu};
}

static int krn_require(krn_context *ctx, const krn_kernel *kernel, const char *extension) {
    char all[KRN_MESSAGE_BYTES] = "";
    KRN_CL(clGetDeviceInfo(ctx->device->device, CL_DEVICE_EXTENSIONS, sizeof all, all, NULL));
    if (strstr(all, extension)) return KRN_OK;
    return krn_fail(ctx, KRN_DEVICE_ERROR, "kernel %s needs %s, which %s lacks", kernel->name, extension, ctx->device_name);
}

static int krn_build(krn_context *ctx, const krn_kernel *kernel, const krn_code *code) {
    struct krn_device *own = ctx->device;
    uint32_t lines = 0;
    int32_t error;
    if (code->needs_f64) KRN_TRY(krn_require(ctx, kernel, "cl_khr_fp64"));
    if (code->needs_atomics64) KRN_TRY(krn_require(ctx, kernel, "cl_khr_int64_base_atomics"));
    const bool is_exact = own->float_config & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT;
    if (own->is_gpu && ((code->needs_denormals && !(own->float_config & CL_FP_DENORM)) || (code->needs_division && !is_exact)))
        return krn_fail(ctx, KRN_DEVICE_ERROR, "kernel %s needs exact f32 arithmetic, which %s lacks: build with --fast-math",
                        kernel->name, ctx->device_name);
    while (code->source[lines]) lines++;
    void *program = clCreateProgramWithSource(own->context, lines, code->source, NULL, &error);
    KRN_TRY(krn_opencl(ctx, error, "clCreateProgramWithSource"));
    const char *options = KRN_FAST_MATH ? "-w -cl-denorms-are-zero" : is_exact ? "-w -cl-fp32-correctly-rounded-divide-sqrt" : "-w";
    error = clBuildProgram(program, 1, &own->device, options, NULL, NULL);
    if (!error) {
        own->programs[code->number] = program;
        return KRN_OK;
    }
    char log[KRN_MESSAGE_BYTES / 2] = "";
    clGetProgramBuildInfo(program, own->device, CL_PROGRAM_BUILD_LOG, sizeof log, log, NULL);
    clReleaseProgram(program);
    return krn_fail(ctx, KRN_DEVICE_ERROR, "%s could not build kernel %s: error %d\n%s", ctx->device_name, kernel->name,
                    (int)error, log);
}

static int krn_prepare(krn_context *ctx, const krn_dispatch *dispatch, int number, int64_t *resident) {
    struct krn_device *own = ctx->device;
    const krn_entry *entry = &dispatch->code->entries[number];
    int32_t error = 0;
    if (!own->programs[dispatch->code->number]) KRN_TRY(krn_build(ctx, dispatch->call->origin->kernel, dispatch->code));
    if (!own->kernels[entry->number])
        own->kernels[entry->number] = clCreateKernel(own->programs[dispatch->code->number], entry->name, &error);
    *resident = own->processors * (int64_t)krn_max(KRN_THREADS_FOR_EACH_UNIT / entry->threads, 1);
    return krn_opencl(ctx, error, "clCreateKernel");
}

static int krn_enqueue(krn_context *ctx, const krn_dispatch *dispatch, const krn_entry *entry, int64_t blocks,
                       krn_grid *grid) {
    const krn_call *call = dispatch->call;
    void *kernel = ctx->device->kernels[entry->number];
    const size_t each = (size_t)entry->threads, all = (size_t)blocks * each;
    const size_t grid_bytes = offsetof(krn_grid, axes) + (size_t)entry->axes * sizeof *grid->axes;
    uint32_t number = 1;
    if (dispatch->code->is_indirect) KRN_CL(clSetKernelArg(kernel, 0, sizeof(void *), &ctx->block.memory));
    else KRN_CL(clSetKernelArg(kernel, 0, call->block_bytes, call->block));
    for (int k = 0; k < dispatch->pointer_count; k++)
        KRN_CL(clSetKernelArg(kernel, number++, sizeof(void *), &dispatch->pointers[k]));
    KRN_CL(clSetKernelArg(kernel, number++, grid_bytes, grid));
    if (entry->has_dynamic_memory)
        KRN_CL(clSetKernelArg(kernel, number, (size_t)(int64_t)krn_max(krn_dynamic_bytes(dispatch, entry), 16), NULL));
    KRN_CL(clEnqueueNDRangeKernel(ctx->device->queue, kernel, 1, NULL, &all, &each, 0, NULL, NULL));
    return krn_opencl(ctx, clFlush(ctx->device->queue), "clFlush");
}
