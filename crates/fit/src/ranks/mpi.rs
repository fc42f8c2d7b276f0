//! Open MPI, as the link between ranks and as the engine on CPUs. Its handles are the addresses of exported variables.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::PathBuf;
use std::ptr::{null_mut, without_provenance};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use candle_core::Tensor;
use sconce_runtime::ops::Site;
use sconce_runtime::{Error, Result};

use super::exchange::Link;
use super::launch::Launch;
use super::library::Library;
use super::reducer::Engine;
use super::worker::{Pending, Worker};

/// The name in releases 3 to 5. Other makes of MPI have other names, and other types for their handles.
const LIBRARY: &str = "libmpi.so.40";
const THREAD_FUNNELED: c_int = 1;
const IN_PLACE: *const c_void = without_provenance(1);
const MAX_ERROR_STRING: usize = 256;
/// Counts are 32-bit.
const MOST_AT_ONCE: usize = 1 << 28;

/// MPI itself is one for the whole process, and aborts if it is started again.
static STARTED: AtomicBool = AtomicBool::new(false);

/// The library must be the launcher's own, and conda puts only the launcher on a search path.
fn beside_mpirun() -> Option<PathBuf> {
    let programs = std::env::split_paths(&std::env::var_os("PATH")?).find(|folder| folder.join("mpirun").is_file())?;
    Some(programs.join("../lib").join(LIBRARY)).filter(|library| library.is_file())
}

type Handle = *mut c_void;

struct Api {
    world: Handle,
    byte: Handle,
    float: Handle,
    sum: Handle,
    send: unsafe extern "C" fn(*const c_void, c_int, Handle, c_int, c_int, Handle) -> c_int,
    receive: unsafe extern "C" fn(*mut c_void, c_int, Handle, c_int, c_int, Handle, *mut c_void) -> c_int,
    all_reduce: unsafe extern "C" fn(*const c_void, *mut c_void, c_int, Handle, Handle, Handle) -> c_int,
    error_string: unsafe extern "C" fn(c_int, *mut c_char, *mut c_int) -> c_int,
    finalize: unsafe extern "C" fn() -> c_int,
}

impl Api {
    /// Starts MPI, and requires that it gives this process the `place` that the launcher did.
    fn start(place: [usize; 2]) -> Result<Self> {
        type Init = unsafe extern "C" fn(*mut c_int, *mut c_void, c_int, *mut c_int) -> c_int;
        type Ask = unsafe extern "C" fn(Handle, *mut c_int) -> c_int;
        type SetHandler = unsafe extern "C" fn(Handle, Handle) -> c_int;
        let library = Library::open(&beside_mpirun().unwrap_or(LIBRARY.into()))
            .map_err(|error| error.advise("Install Open MPI 3 to 5, or add its folder to LD_LIBRARY_PATH"))?;
        if STARTED.swap(true, Ordering::Relaxed) {
            return Err(Error::input("MPI starts only once in a process: join once, and share the `Ranks`"));
        }
        let [mut threads, mut rank, mut size] = [0; 3];
        // SAFETY: the types are those of Open MPI's `mpi.h`, and each pointer is to a live integer.
        let api = unsafe {
            let api = Self {
                world: library.get("ompi_mpi_comm_world")?,
                byte: library.get("ompi_mpi_byte")?,
                float: library.get("ompi_mpi_float")?,
                sum: library.get("ompi_mpi_op_sum")?,
                send: library.get("MPI_Send")?,
                receive: library.get("MPI_Recv")?,
                all_reduce: library.get("MPI_Allreduce")?,
                error_string: library.get("MPI_Error_string")?,
                finalize: library.get("MPI_Finalize")?,
            };
            api.check(library.get::<Init>("MPI_Init_thread")?(
                null_mut(),
                null_mut(),
                THREAD_FUNNELED,
                &raw mut threads,
            ))?;
            let return_errors = library.get("ompi_mpi_errors_return")?;
            api.check(library.get::<SetHandler>("MPI_Comm_set_errhandler")?(api.world, return_errors))?;
            api.check(library.get::<Ask>("MPI_Comm_rank")?(api.world, &raw mut rank))?;
            api.check(library.get::<Ask>("MPI_Comm_size")?(api.world, &raw mut size))?;
            api
        };
        if [rank as usize, size as usize] != place {
            let found = format!("MPI makes this rank {rank} of {size}, and the launcher {} of {}", place[0], place[1]);
            return Err(Error::input(found).advise(format!("Use the `mpirun` that came with {LIBRARY}")));
        }
        Ok(api)
    }

    fn check(&self, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let (mut text, mut len) = ([0u8; MAX_ERROR_STRING + 1], 0);
        // SAFETY: there is room for the longest text.
        unsafe { (self.error_string)(code, text.as_mut_ptr().cast(), &raw mut len) };
        Err(Error::failed(format!("MPI: {}", CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy())))
    }

    fn send(&self, to: usize, bytes: &[u8]) -> Result<()> {
        bytes.chunks(MOST_AT_ONCE).try_for_each(|part| {
            // SAFETY: the call reads `part`, and has finished with it when it returns.
            self.check(unsafe {
                (self.send)(part.as_ptr().cast(), part.len() as c_int, self.byte, to as c_int, 0, self.world)
            })
        })
    }

    fn receive(&self, from: usize, bytes: &mut [u8]) -> Result<()> {
        bytes.chunks_mut(MOST_AT_ONCE).try_for_each(|part| {
            let (start, len) = (part.as_mut_ptr().cast(), part.len() as c_int);
            // SAFETY: the call writes at most `part`, and a null status is one that is ignored.
            self.check(unsafe { (self.receive)(start, len, self.byte, from as c_int, 0, self.world, null_mut()) })
        })
    }
}

pub(super) struct Mpi(Worker<Api>);

impl Mpi {
    pub(super) fn start(launch: &Launch, timeout: Duration) -> Result<Self> {
        let place = [launch.rank, launch.size];
        let late = || Error::failed(format!("not every rank joined MPI in {} s", timeout.as_secs_f64()));
        Worker::start("mpi", Instant::now() + timeout, move || Api::start(place))?.map(Self).ok_or_else(late)
    }
}

impl Link for Mpi {
    fn send(&self, to: usize, message: Vec<u8>, deadline: Instant) -> Result<Option<()>> {
        let header = (message.len() as u64).to_le_bytes();
        self.0.submit(move |api| api.send(to, &header).and_then(|()| api.send(to, &message))).wait(deadline)
    }

    fn receive(&self, from: usize, deadline: Instant) -> Result<Option<Vec<u8>>> {
        let receive = move |api: &mut Api| {
            let mut header = [0; 8];
            api.receive(from, &mut header)?;
            let mut message = vec![0; u64::from_le_bytes(header) as usize];
            api.receive(from, &mut message).map(|()| message)
        };
        self.0.submit(receive).wait(deadline)
    }

    fn close(&self, deadline: Instant) {
        // SAFETY: this is the thread that started MPI, and no call follows.
        self.0.submit(|api| api.check(unsafe { (api.finalize)() })).wait(deadline).ok();
    }
}

impl Engine for Mpi {
    fn sum(&self, site: &Site, tensor: Tensor) -> Result<Pending<()>> {
        let address = site.address(&tensor)?;
        Ok(self.0.submit(move |api| {
            let len = tensor.elem_count();
            (0..len).step_by(MOST_AT_ONCE).try_for_each(|start| {
                let (values, count) = ((address + 4 * start) as *mut c_void, MOST_AT_ONCE.min(len - start) as c_int);
                // SAFETY: this job keeps the f32 tensor alive, and nothing else touches it until the job is waited for.
                api.check(unsafe { (api.all_reduce)(IN_PLACE, values, count, api.float, api.sum, api.world) })
            })
        }))
    }
}
