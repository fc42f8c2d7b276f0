// Hopper's barriers in shared memory, and its copy engine for tiles.
#pragma once
#include "mma.cuh"

// The twin of `TensorMap` in tensor_map.rs.
struct alignas(64) TensorMap {
    u64 opaque[16];
};
static_assert(sizeof(TensorMap) == 128);

// A turn is over when the set number of threads has arrived, and all the bytes that were announced have too.
struct Barrier {
    u64 state;

    INLINE void set_up(int arrivals) { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)); }

    INLINE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }

    INLINE void arrive_and_announce(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
    }

    // At the same barrier in block `rank` of the cluster.
    INLINE void arrive_at(int rank) {
        asm volatile("{ .reg .b32 far; mapa.shared::cluster.u32 far, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [far]; }"
                     ::"r"(shared_address(this)), "r"(rank) : "memory");
    }

    // Only the parity of `turn` counts, and turn -1 is over from the start.
    INLINE void wait(int turn) {
        asm volatile("{ .reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; @!over bra again; }"
                     ::"r"(shared_address(this)), "r"(turn & 1) : "memory");
    }
};

// Stages that one thread fills and some warps read, over and over. Both sides count the stages that they have passed.
// So many `LANES` of each warp arrive when it has read a stage.
template <int STAGES, int LANES = 1> struct Ring {
    Barrier loaded[STAGES], released[STAGES];

    INLINE void set_up(int warps) {
        if (threadIdx.x >= STAGES) return;
        loaded[threadIdx.x].set_up(1);
        released[threadIdx.x].set_up(warps * LANES);
    }

    // Waits until the stage is free. Its copies report to the barrier that is returned.
    INLINE Barrier& begin_load(u32 passed, int bytes) {
        released[passed % STAGES].wait(passed / STAGES - 1);
        loaded[passed % STAGES].arrive_and_announce(bytes);
        return loaded[passed % STAGES];
    }

    INLINE void wait_for_load(u32 passed) { loaded[passed % STAGES].wait(passed / STAGES); }

    // Once for each reading warp.
    INLINE void release(u32 passed) {
        __syncwarp();
        if (threadIdx.x % 32 < LANES) released[passed % STAGES].arrive();
    }
};

// True in one lane of the warp. The compiler then knows that a copy is asked for once, and writes no loop around it.
INLINE bool is_elected() {
    u32 elected;
    asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }" : "=r"(elected));
    return elected;
}

// For each thread of a warpgroup. A raise waits until other warpgroups have given up enough.
template <int COUNT> INLINE void lower_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> INLINE void raise_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// A block's last warpgroup only copies, and leaves most of its registers to the `GROUPS` that multiply.
template <int GROUPS> INLINE void give_registers() { lower_registers<GROUPS == 2 ? 24 : 32>(); }
template <int GROUPS> INLINE void take_registers() { raise_registers<GROUPS == 2 ? 240 : GROUPS == 3 ? 160 : 112>(); }

// After all barriers of the cluster have been set up, and before any is used.
INLINE void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

#define COPY_BOX "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"

INLINE void copy_box(void* target, const TensorMap& map, int row, int column, Barrier& done) {
    asm volatile(COPY_BOX " [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(shared_address(target)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&done)) : "memory");
}

// The same for what is read once. It is the first to leave the L2 cache.
INLINE void stream_box(void* target, const TensorMap& map, int row, int column, Barrier& done) {
    asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy; " COPY_BOX ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], policy; }"
                 ::"r"(shared_address(target)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&done)) : "memory");
}

INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Stores `values` at `place` in block `rank` of the cluster, and reports their bytes to `done` there.
INLINE void send_to(int rank, float2& place, float2 values, Barrier& done) {
    asm volatile("{ .reg .b32 place, done; mapa.shared::cluster.u32 place, %0, %2; mapa.shared::cluster.u32 done, %1, %2; "
                 "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [place], {%3, %4}, [done]; }"
                 ::"r"(shared_address(&place)), "r"(shared_address(&done)), "r"(rank), "f"(values.x), "f"(values.y) : "memory");
}

// From a tensor of four dimensions. `at` lists them from the outermost, and may lie outside the tensor.
INLINE void copy_box(void* target, const TensorMap& map, const int (&at)[4], Barrier& done) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
                 ::"r"(shared_address(target)), "l"(&map), "r"(at[3]), "r"(at[2]), "r"(at[1]), "r"(at[0]), "r"(shared_address(&done)) : "memory");
}

// After a thread's own stores to shared memory, and before the copy engine or the tensor cores read them.
INLINE void publish_stores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The other way. What lies outside the tensor is left out.
INLINE void store_box(const TensorMap& map, const int (&at)[4], const void* source) {
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5]; cp.async.bulk.commit_group;"
                 ::"l"(&map), "r"(at[3]), "r"(at[2]), "r"(at[1]), "r"(at[0]), "r"(shared_address(source)) : "memory");
}

// Until the sources of this thread's `store_box` calls may be overwritten.
INLINE void wait_for_stored_boxes() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

INLINE void copy_run(void* target, const void* source, int bytes, Barrier& done) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(shared_address(target)), "l"(source), "r"(bytes), "r"(shared_address(&done)) : "memory");
}

// To the same place in both blocks of a cluster.
INLINE void copy_box_to_both(void* target, const TensorMap& map, int row, int column, Barrier& done) {
    asm volatile(COPY_BOX ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(shared_address(target)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&done)), "h"((u16)3) : "memory");
}
