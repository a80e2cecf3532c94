/* The CPU as a device. The object file has the kernels and their thread pool. */

#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#define KRN_PAGE 4096
#define KRN_LINE 64

void KRN_LINKED(krn_reset)(void);
void KRN_LINKED(krn_set_threads)(int64_t count);
int32_t KRN_LINKED(krn_launch)(const void *kernel, void *block, void **pointers, void *interrupted, void *context);

static void krn_start_pool(void) {
    KRN_LINKED(krn_reset)();
    pthread_atfork(NULL, NULL, KRN_LINKED(krn_reset));
}

static long krn_cores(void) {
#ifdef CPU_COUNT
    cpu_set_t allowed;
    if (!sched_getaffinity(0, sizeof allowed, &allowed)) return CPU_COUNT(&allowed);
#endif
    return sysconf(_SC_NPROCESSORS_ONLN);
}

static int krn_open(krn_context *ctx, void *queue) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const char *asked = getenv("KRN_THREADS");
    char *end = NULL;
    const long threads = asked && *asked ? strtol(asked, &end, 10) : krn_cores();
    strcpy(ctx->device_name, "cpu");
    if (queue) return krn_fail(ctx, KRN_BAD_ARGUMENT, "this library runs on the cpu, so its queue must be NULL");
    if (!(KRN_PROCESSOR_SUITS))
        return krn_fail(ctx, KRN_DEVICE_ERROR, "this library was built for the processor %s, and this one lacks some "
                        "of its instructions; run krn build again with another --cpu", KRN_PROCESSOR);
    if (end && (*end || threads < 1))
        return krn_fail(ctx, KRN_DEVICE_ERROR, "KRN_THREADS must be a whole number from 1, not '%s'", asked);
    pthread_once(&once, krn_start_pool);
    KRN_LINKED(krn_set_threads)((int64_t)krn_min(threads, KRN_MAX_THREADS));
    return KRN_OK;
}

static void krn_close(krn_context *ctx) { (void)ctx; }

static void *krn_queue(krn_context *ctx) { return (void)ctx, NULL; }

/* Large blocks start at different places in a page. Else a load from one waits for a store to the next. */
static int krn_allocate(krn_context *ctx, size_t bytes, void **memory) {
    const bool is_large = bytes >= 16 * KRN_PAGE;
    const size_t skipped = KRN_LINE + (is_large ? ctx->allocations++ * 25 * KRN_LINE % KRN_PAGE : 0);
    void *base;
    if (bytes > SIZE_MAX - skipped || posix_memalign(&base, is_large ? KRN_PAGE : KRN_LINE, skipped + bytes))
        return krn_no_room(ctx, bytes);
#ifdef MADV_HUGEPAGE
    if (bytes >= 1024 * KRN_PAGE) madvise(base, skipped + bytes, MADV_HUGEPAGE);
#endif
    *memory = (char *)base + skipped;
    ((void **)*memory)[-1] = base;
    return KRN_OK;
}

/* The number after `key` on the first line of a file that has one there, or -1. */
static inline krn_wide krn_number_in(const char *folder, const char *name, const char *key) {
    char text[1024];
    unsigned long long number = 0;
    bool is_found = false;
    snprintf(text, sizeof text, "%.900s/%.60s", folder, name);
    FILE *file = fopen(text, "r");
    while (file && !is_found && fgets(text, sizeof text, file))
        is_found = !strncmp(text, key, strlen(key)) && sscanf(text + strlen(key), "%llu", &number) == 1;
    if (file) fclose(file);
    return is_found ? (krn_wide)number : -1;
}

/* Linux grants more than the system or a control group has, and kills the process when that is touched. */
static inline krn_wide krn_free_bytes(krn_context *ctx) {
    krn_wide bytes = 1024 * krn_number_in("/proc", "meminfo", "MemAvailable:");
    if (krn_number_in("/proc/sys/vm", "overcommit_memory", "") == 2)
        bytes = krn_min(bytes, 1024 * (krn_number_in("/proc", "meminfo", "CommitLimit:") -
                                       krn_number_in("/proc", "meminfo", "Committed_AS:")));
    for (int k = 0; k < 2; k++) {
        struct rlimit limit;
        if (!getrlimit(k ? RLIMIT_DATA : RLIMIT_AS, &limit) && limit.rlim_cur != RLIM_INFINITY)
            bytes = krn_min(bytes, limit.rlim_cur - 1024 * krn_number_in("/proc/self", "status", k ? "VmData:" : "VmSize:"));
    }
    char line[800], folder[900];
    FILE *groups = fopen("/proc/self/cgroup", "r");
    while (groups && fgets(line, sizeof line, groups)) {
        const char *const old = strstr(line, ":memory:"), *const path = strchr(line, '/');
        if (!path || !(old || strstr(line, "::/"))) continue;
        snprintf(folder, sizeof folder, "/sys/fs/cgroup%s%.*s", old ? "/memory" : "", (int)strcspn(path, "\n"), path);
        for (; strlen(folder) >= strlen("/sys/fs/cgroup"); *strrchr(folder, '/') = 0) {
            const krn_wide most = krn_number_in(folder, old ? "memory.limit_in_bytes" : "memory.max", "");
            const krn_wide used = krn_number_in(folder, old ? "memory.usage_in_bytes" : "memory.current", "");
            const krn_wide cached = krn_number_in(folder, "memory.stat", old ? "total_inactive_file" : "inactive_file");
            if (most >= 0) bytes = krn_min(bytes, most - used + krn_max(cached, 0));
        }
    }
    if (groups) fclose(groups);
    return (void)ctx, krn_max(bytes, 0);
}

/* What the arguments will take once they are touched. The process's total leaves out pages that were only read. */
static inline krn_wide krn_absent_bytes(const krn_buffer *buffers, int count) {
    krn_wide bytes = 0, resident = 0;
    for (int k = 0; k < count; k++) {
        bytes += buffers[k].bytes;
#ifdef __linux__
        unsigned char flags[4096];
        const uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE), start = (uintptr_t)buffers[k].block.memory;
        for (uintptr_t at = start / page + 1, end = (start + buffers[k].bytes) / page; at < end; at += sizeof flags) {
            const size_t pages = (size_t)krn_min(end - at, sizeof flags);
            if (mincore((void *)(at * page), pages * page, flags)) break;
            for (size_t n = 0; n < pages; n++) resident += (flags[n] & 1) * page;
        }
#endif
    }
    return bytes - krn_max(0, krn_min(resident, 1024 * krn_number_in("/proc/self", "status", "RssAnon:")));
}

static void krn_release(krn_context *ctx, void *memory) { (void)ctx, free(((void **)memory)[-1]); }

static int krn_locate(krn_context *ctx, void *memory, krn_place *place) {
    *place = (krn_place){NULL, (uintptr_t)memory, UINT64_MAX};
    return krn_wait(ctx);
}

static int krn_write(krn_context *ctx, void *memory, const void *data, size_t bytes) {
    memcpy(memory, data, bytes);
    return krn_wait(ctx);
}

static int krn_read(krn_context *ctx, void *data, void *memory, size_t bytes) {
    return krn_write(ctx, data, memory, bytes);
}

static int krn_send(krn_context *ctx, void *memory, const void *data, size_t bytes) {
    return krn_write(ctx, memory, data, bytes);
}

static int krn_copy(krn_context *ctx, void *to, size_t to_offset, void *from, size_t from_offset, size_t bytes) {
    return krn_write(ctx, (char *)to + to_offset, (char *)from + from_offset, bytes);
}

static int krn_zero(krn_context *ctx, void *memory, size_t bytes) {
    memset(memory, 0, bytes);
    return krn_wait(ctx);
}

static int krn_wait(krn_context *ctx) { return (void)ctx, KRN_OK; }

static int krn_run(krn_context *ctx, const krn_call *call, void **pointers) {
    const krn_kernel *kernel = call->origin->kernel;
    const int64_t local_bytes = krn_clamped(krn_add(call->variant->code->local_bytes, call->dynamic_local_bytes));
    KRN_TRY(krn_within(ctx, kernel, kernel->group_size, KRN_MAX_GROUP_SIZE, "work-items in a group"));
    KRN_TRY(krn_within(ctx, kernel, local_bytes, KRN_MAX_LOCAL_BYTES, "bytes of local memory"));
    if (!KRN_LINKED(krn_launch)(call->variant->code->plan_and_work, call->block, pointers, NULL, NULL)) return KRN_OK;
    return krn_fail(ctx, KRN_DEVICE_ERROR, "cpu: out of memory for the local and private arrays of kernel %s",
                    kernel->name);
}
