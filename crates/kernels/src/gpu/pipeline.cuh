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

// After all barriers of the cluster have been set up, and before any is used.
INLINE void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

#define COPY_BOX "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"

INLINE void copy_box(void* target, const TensorMap& map, int row, int column, Barrier& done) {
    asm volatile(COPY_BOX " [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(shared_address(target)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&done)) : "memory");
}

// To the same place in both blocks of a cluster.
INLINE void copy_box_to_both(void* target, const TensorMap& map, int row, int column, Barrier& done) {
    asm volatile(COPY_BOX ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(shared_address(target)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&done)), "h"((u16)3) : "memory");
}
