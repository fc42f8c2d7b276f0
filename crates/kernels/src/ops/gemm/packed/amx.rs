//! The kernel for AMX, which multiplies 16 by 16 words in one instruction.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::sync::LazyLock;

use half::bf16;

use super::{Kernel, LINE, Line};
use crate::Simd;

/// Whether the processor has AMX for bf16, and the operating system lets this process use it.
pub(super) fn is_usable() -> bool {
    static USABLE: LazyLock<bool> = LazyLock::new(|| {
        const BF16_AND_TILES: u32 = 1 << 22 | 1 << 24;
        Simd::detect() == Simd::Avx512 && __cpuid_count(7, 0).edx & BF16_AND_TILES == BF16_AND_TILES && is_granted()
    });
    *USABLE
}

/// Linux saves the tile registers only for a process that has asked it to.
#[cfg(target_os = "linux")]
fn is_granted() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: the call takes two numbers, and touches no memory.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

#[cfg(not(target_os = "linux"))]
fn is_granted() -> bool {
    false
}

/// Eight registers of sixteen lines each. Tests have an emulation of them.
pub(super) trait Tiles {
    /// What the loops around them are compiled for.
    const LEVEL: Simd;

    /// # Safety
    /// The processor must have them.
    unsafe fn configure() -> Self;

    fn zero<const TILE: usize>(&mut self);

    /// # Safety
    /// Sixteen lines, `pitch` apart, must be readable from `first` on.
    unsafe fn load<const TILE: usize>(&mut self, first: *const Line, pitch: usize);

    /// # Safety
    /// The same lines must be writable.
    unsafe fn store<const TILE: usize>(&mut self, first: *mut Line, pitch: usize);

    /// Adds the product of `A` and `B`, which hold pairs of bf16, to the f32 `SUMS`.
    fn add_product<const SUMS: usize, const A: usize, const B: usize>(&mut self);
}

/// The processor's own, which are this thread's until it is dropped.
pub(super) struct TileRegisters(());

/// What `ldtilecfg` reads.
#[repr(C, align(64))]
struct TileConfig {
    palette: u8,
    reserved: [u8; 15],
    row_bytes: [[u16; 8]; 2],
    rows: [[u8; 8]; 2],
}

impl Tiles for TileRegisters {
    const LEVEL: Simd = Simd::Avx512;

    #[inline(always)]
    unsafe fn configure() -> Self {
        static CONFIG: TileConfig =
            TileConfig { palette: 1, reserved: [0; 15], row_bytes: [[64; 8], [0; 8]], rows: [[16; 8], [0; 8]] };
        // SAFETY: the caller's promise. The compiler keeps nothing of its own in these registers.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &CONFIG, options(nostack, readonly, preserves_flags)) };
        Self(())
    }

    #[inline(always)]
    fn zero<const TILE: usize>(&mut self) {
        // SAFETY: the registers are configured.
        unsafe { asm!("tilezero tmm{}", const TILE, options(nostack, nomem, preserves_flags)) };
    }

    #[inline(always)]
    unsafe fn load<const TILE: usize>(&mut self, first: *const Line, pitch: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            asm!(
                "tileloadd tmm{}, [{} + {}]", const TILE, in(reg) first, in(reg) pitch * size_of::<Line>(),
                options(nostack, readonly, preserves_flags),
            );
        }
    }

    #[inline(always)]
    unsafe fn store<const TILE: usize>(&mut self, first: *mut Line, pitch: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            asm!(
                "tilestored [{} + {}], tmm{}", in(reg) first, in(reg) pitch * size_of::<Line>(), const TILE,
                options(nostack, preserves_flags),
            );
        }
    }

    #[inline(always)]
    fn add_product<const SUMS: usize, const A: usize, const B: usize>(&mut self) {
        // SAFETY: the registers are configured.
        unsafe {
            asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const SUMS, const A, const B, options(nostack, nomem, preserves_flags));
        }
    }
}

impl Drop for TileRegisters {
    /// While they are in use, every switch of threads saves 8 KB more.
    fn drop(&mut self) {
        // SAFETY: the registers are configured.
        unsafe { asm!("tilerelease", options(nostack, nomem, preserves_flags)) };
    }
}

/// Registers 0 to 3 hold two by two tiles of sums, 4 and 5 the rows of `a`, and 6 and 7 the columns of `b`.
pub(super) struct Amx<T>(T);

impl<T: Tiles> Kernel for Amx<T> {
    type Value = bf16;
    const LEVEL: Simd = T::LEVEL;
    const ROWS: usize = 2 * LINE;
    const LINES: usize = 2;
    const DEPTH: usize = 1024;
    const TASK_ROWS: usize = 256;

    #[inline(always)]
    unsafe fn start() -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { T::configure() })
    }

    #[inline(always)]
    unsafe fn multiply(&mut self, tile: *const Line, panel: *const Line, words: usize, sums: &mut [Line]) {
        let Self(tiles) = self;
        let sums = sums[..Self::ROWS * Self::LINES].as_mut_ptr();
        tiles.zero::<0>();
        tiles.zero::<1>();
        tiles.zero::<2>();
        tiles.zero::<3>();
        // SAFETY: the caller's promise covers the operands, and `sums` has been found long enough.
        unsafe {
            for step in 0..words.div_ceil(LINE) {
                let (a, b) = (tile.add(step), panel.add(step * LINE * Self::LINES));
                // Each load comes as late as it can, since it waits for the last product that read its register.
                tiles.load::<4>(a, Self::PITCH);
                tiles.load::<6>(b, Self::LINES);
                tiles.add_product::<0, 4, 6>();
                tiles.load::<7>(b.add(1), Self::LINES);
                tiles.add_product::<1, 4, 7>();
                tiles.load::<5>(a.add(LINE * Self::PITCH), Self::PITCH);
                tiles.add_product::<2, 5, 6>();
                tiles.add_product::<3, 5, 7>();
            }
            let lower = sums.add(LINE * Self::LINES);
            tiles.store::<0>(sums, Self::LINES);
            tiles.store::<1>(sums.add(1), Self::LINES);
            tiles.store::<2>(lower, Self::LINES);
            tiles.store::<3>(lower.add(1), Self::LINES);
        }
    }
}
