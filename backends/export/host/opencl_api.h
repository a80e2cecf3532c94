/* The part of OpenCL 1.2 that this library calls, so that building it takes the loader and no headers. */

enum {
    CL_DEVICE_TYPE_CPU = 1 << 1, CL_DEVICE_TYPE_GPU = 1 << 2,
    CL_DEVICE_TYPE = 0x1000, CL_DEVICE_MAX_COMPUTE_UNITS = 0x1002, CL_DEVICE_MAX_WORK_GROUP_SIZE = 0x1004,
    CL_DEVICE_MAX_PARAMETER_SIZE = 0x1017, CL_DEVICE_SINGLE_FP_CONFIG = 0x101B, CL_DEVICE_LOCAL_MEM_SIZE = 0x1023,
    CL_DEVICE_EXTENSIONS = 0x1030, CL_FP_DENORM = 1, CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT = 1 << 7,
    CL_QUEUE_CONTEXT = 0x1090, CL_QUEUE_DEVICE = 0x1091, CL_QUEUE_PROPERTIES = 0x1093, CL_QUEUE_OUT_OF_ORDER = 1,
    CL_MEM_READ_WRITE = 1, CL_MEM_SIZE = 0x1102, CL_MEM_ASSOCIATED_MEMOBJECT = 0x1107, CL_MEM_OFFSET = 0x1108,
    CL_PROGRAM_BUILD_LOG = 0x1183
};

int32_t clGetPlatformIDs(uint32_t room, void **platforms, uint32_t *count);
int32_t clGetDeviceIDs(void *platform, uint64_t type, uint32_t room, void **devices, uint32_t *count);
int32_t clGetDeviceInfo(void *device, uint32_t name, size_t room, void *value, size_t *size);
void *clCreateContext(const intptr_t *properties, uint32_t count, void *const *devices, void (*notify)(void),
                      void *data, int32_t *error);
int32_t clReleaseContext(void *context);
void *clCreateCommandQueue(void *context, void *device, uint64_t properties, int32_t *error);
int32_t clRetainCommandQueue(void *queue);
int32_t clReleaseCommandQueue(void *queue);
int32_t clGetCommandQueueInfo(void *queue, uint32_t name, size_t room, void *value, size_t *size);
int32_t clFlush(void *queue);
int32_t clFinish(void *queue);
void *clCreateBuffer(void *context, uint64_t flags, size_t size, void *host, int32_t *error);
int32_t clReleaseMemObject(void *memory);
int32_t clGetMemObjectInfo(void *memory, uint32_t name, size_t room, void *value, size_t *size);
int32_t clEnqueueReadBuffer(void *queue, void *memory, uint32_t blocking, size_t offset, size_t size, void *data,
                            uint32_t waits, void *const *events, void **event);
int32_t clEnqueueWriteBuffer(void *queue, void *memory, uint32_t blocking, size_t offset, size_t size, const void *data,
                             uint32_t waits, void *const *events, void **event);
int32_t clEnqueueCopyBuffer(void *queue, void *from, void *to, size_t from_offset, size_t to_offset, size_t size,
                            uint32_t waits, void *const *events, void **event);
int32_t clEnqueueFillBuffer(void *queue, void *memory, const void *pattern, size_t pattern_size, size_t offset,
                            size_t size, uint32_t waits, void *const *events, void **event);
void *clCreateProgramWithSource(void *context, uint32_t count, const char *const *strings, const size_t *lengths,
                                int32_t *error);
int32_t clBuildProgram(void *program, uint32_t count, void *const *devices, const char *options, void (*notify)(void),
                       void *data);
int32_t clGetProgramBuildInfo(void *program, void *device, uint32_t name, size_t room, void *value, size_t *size);
int32_t clReleaseProgram(void *program);
void *clCreateKernel(void *program, const char *name, int32_t *error);
int32_t clReleaseKernel(void *kernel);
int32_t clSetKernelArg(void *kernel, uint32_t number, size_t size, const void *value);
int32_t clEnqueueNDRangeKernel(void *queue, void *kernel, uint32_t axes, const size_t *offset, const size_t *all,
                               const size_t *each, uint32_t waits, void *const *events, void **event);
