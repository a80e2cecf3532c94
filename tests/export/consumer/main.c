/* Valid as C and as C++, and for every target. */
#include <stdio.h>
#include <stdlib.h>

#define N 16 /* programs do this, and the header must bear it */
#include "sim.h"

#ifdef OPENCL
#define AS(type, memory) memory
#else
#define AS(type, memory) (type *)memory
#endif
#define CHECK(call) do { if ((call) != SIM_OK) { puts(sim_error(ctx)); sim_destroy(ctx); return 1; } } while (0)

int main(void) {
    sim_context *ctx;
    sim_memory x, index, out, total;
    sim_stack hits = {NULL, 4, 0, 0};
    float values[N], sums[2];
    int32_t indices[N];
    sim_Hit first;
    double sum;
    for (int i = 0; i < N; i++) values[i] = (float)(indices[i] = i);
    indices[5] = N;

    CHECK(sim_create(&ctx, NULL));
    CHECK(sim_allocate(ctx, sizeof values, &x));
    CHECK(sim_allocate(ctx, sizeof indices, &index));
    CHECK(sim_allocate(ctx, sizeof values, &out));
    CHECK(sim_allocate(ctx, sizeof sum, &total));
    CHECK(sim_allocate(ctx, 4 * sizeof first, &hits.items));
    CHECK(sim_upload(ctx, x, values, sizeof values));
    CHECK(sim_upload(ctx, index, indices, sizeof indices));

    CHECK(sim_launch_detect(ctx, AS(float, x), sim_default_detect_settings, &hits, AS(double, total), N));
    CHECK(sim_launch_rotate(ctx, AS(float, x), sim_default_rotate_places, N));
    CHECK(sim_launch_block_sums(ctx, AS(float, x), AS(float, out), N));
    CHECK(sim_sync(ctx));
    CHECK(sim_download(ctx, &sum, total, sizeof sum));
    CHECK(sim_download(ctx, sums, out, sizeof sums));
    CHECK(sim_download(ctx, &first, hits.items, sizeof first));
    printf("total %g, %d hits, %d dropped, offset %g, sums %g %g\n", sum, (int)hits.size, (int)hits.dropped,
           2 * first.energy - first.cell, sums[0], sums[1]);

    if (getenv("FAULT")) {
        CHECK(sim_launch_gather(ctx, AS(float, x), AS(int32_t, index), AS(float, out), N, N));
        CHECK(sim_sync(ctx));
    }
    sim_destroy(ctx);
    return 0;
}
