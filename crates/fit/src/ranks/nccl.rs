//! NCCL, the engine on GPUs. Its sums run on a stream of their own, beside the backward pass.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use candle_core::Tensor;
use sconce_runtime::ops::{SideStream, Site};
use sconce_runtime::{Error, Result};

use super::Ranks;
use super::exchange::Group;
use super::library::Library;
use super::reducer::Engine;
use super::worker::{Pending, Worker};

const LIBRARY: &str = "libnccl.so.2";
const FLOAT32: c_int = 7;
const SUM: c_int = 0;
/// Between looks at a sum that is under way.
const PAUSE: Duration = Duration::from_micros(20);

type Handle = *mut c_void;

/// Where the ranks find each other. Rank 0 makes it.
#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; 128]);

#[derive(Clone, Copy)]
struct Api {
    unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    init_rank: unsafe extern "C" fn(*mut Handle, c_int, UniqueId, c_int) -> c_int,
    all_reduce: unsafe extern "C" fn(*const c_void, *mut c_void, usize, c_int, c_int, Handle, Handle) -> c_int,
    async_error: unsafe extern "C" fn(Handle, *mut c_int) -> c_int,
    abort: unsafe extern "C" fn(Handle) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
    last_error: unsafe extern "C" fn(Handle) -> *const c_char,
}

impl Api {
    fn load() -> Result<Self> {
        let library = Library::open(LIBRARY.as_ref())?;
        // SAFETY: the types are those of `nccl.h`.
        unsafe {
            Ok(Self {
                unique_id: library.get("ncclGetUniqueId")?,
                init_rank: library.get("ncclCommInitRank")?,
                all_reduce: library.get("ncclAllReduce")?,
                async_error: library.get("ncclCommGetAsyncError")?,
                abort: library.get("ncclCommAbort")?,
                error_string: library.get("ncclGetErrorString")?,
                last_error: library.get("ncclGetLastError")?,
            })
        }
    }

    fn check(&self, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: both return a C string that the library keeps, and the second needs no communicator.
        let [meaning, detail] = unsafe {
            [(self.error_string)(code), (self.last_error)(null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        Err(Error::failed(format!("NCCL: {meaning}. {}", detail.trim()).trim_end()))
    }
}

struct Communicator {
    api: Api,
    /// Null once it has been aborted.
    handle: Handle,
    stream: Arc<SideStream>,
}

impl Communicator {
    /// Returns whether the sum ended by `deadline`.
    fn sum(&self, address: usize, len: usize, deadline: Instant) -> Result<bool> {
        let (Self { api, handle, stream }, values) = (self, address as *mut c_void);
        if handle.is_null() {
            return Err(Error::failed("NCCL was stopped by an earlier failure"));
        }
        // SAFETY: the caller keeps `len` f32 values at `address` alive, and leaves them alone, until this returns.
        api.check(unsafe { (api.all_reduce)(values, values, len, FLOAT32, SUM, *handle, stream.handle()) })?;
        while !stream.is_idle()? {
            let mut state = 0;
            // SAFETY: the communicator is open, and the pointer is to a live integer.
            api.check(unsafe { (api.async_error)(*handle, &raw mut state) }).and_then(|()| api.check(state))?;
            if Instant::now() > deadline {
                return Ok(false);
            }
            std::thread::sleep(PAUSE);
        }
        Ok(true)
    }

    /// Frees it without waiting for other ranks, and ends a kernel that waits for one, which would block the GPU forever.
    fn abort(&mut self) {
        let handle = std::mem::replace(&mut self.handle, null_mut());
        if !handle.is_null() {
            // SAFETY: it was open, and is never used again.
            unsafe { (self.api.abort)(handle) };
        }
    }
}

pub(super) struct Nccl {
    worker: Worker<Communicator>,
    stream: Arc<SideStream>,
    timeout: Duration,
    silence: Error,
}

impl Nccl {
    pub(super) fn connect(ranks: &Ranks, group: &Group, site: &Site) -> Result<Self> {
        let api = Api::load()
            .map_err(|error| error.advise("Install NCCL 2.13 or later, or add its folder to LD_LIBRARY_PATH"))?;
        let (stream, mut id) = (Arc::new(site.side_stream()?), UniqueId([0; 128]));
        if ranks.is_first() {
            // SAFETY: the pointer is to a live id.
            api.check(unsafe { (api.unique_id)(&raw mut id) })?;
        }
        id.0 = ranks.first(id.0.to_vec())?.try_into().map_err(|_| Error::failed("NCCL's id was cut short"))?;
        let (rank, size, timeout, its_stream) =
            (ranks.rank() as c_int, ranks.size() as c_int, group.timeout, stream.clone());
        let open = move || {
            let mut handle = null_mut();
            its_stream.bind_to_thread()?;
            // SAFETY: the pointer is to a live handle, and this thread's device is the runtime's.
            api.check(unsafe { (api.init_rank)(&raw mut handle, size, id, rank) })?;
            Ok(Communicator { api, handle, stream: its_stream })
        };
        let late = || {
            Error::failed(format!("NCCL did not connect the ranks in {} s", timeout.as_secs_f64()))
                .advise("NCCL_DEBUG=INFO shows how far it got")
        };
        let worker = Worker::start("nccl", Instant::now() + timeout, open)?.ok_or_else(late)?;
        Ok(Self { worker, stream, timeout, silence: group.silence("a rank") })
    }
}

impl Engine for Nccl {
    fn sum(&self, site: &Site, tensor: Tensor) -> Result<Pending<()>> {
        let (address, written) = (site.address(&tensor)?, self.stream.mark()?);
        let (timeout, silence) = (self.timeout, self.silence.clone());
        Ok(self.worker.submit(move |communicator| {
            let ended = (communicator.stream.wait_for(&written))
                .and_then(|()| communicator.sum(address, tensor.elem_count(), Instant::now() + timeout))
                .and_then(|ended| if ended { Ok(()) } else { Err(silence) });
            ended.inspect_err(|_| communicator.abort())
        }))
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        // Waited for, so that the process does not exit while NCCL is using the driver.
        let closed = self.worker.submit(|communicator| {
            communicator.abort();
            Ok(())
        });
        closed.wait(Instant::now() + Duration::from_secs(10)).ok();
    }
}
