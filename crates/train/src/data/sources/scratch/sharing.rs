//! How processes find one nameless file.
//!
//! The first to need it takes an abstract socket's name, which vanishes with the process, and tells whoever connects
//! its process and descriptor numbers. They open the file through `/proc`, which only the same user may.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use super::Key;

/// A name is taken a moment before it answers, and may be given up at any time.
const ATTEMPTS: usize = 20;
const PAUSE: Duration = Duration::from_millis(50);

/// How long an owner may take to answer. One that was suspended never does.
const PATIENCE: Duration = Duration::from_secs(10);

/// Tells other processes where a file is, until it is dropped.
pub(super) struct Offer {
    address: SocketAddr,
    withdrawn: Arc<AtomicBool>,
}

/// The file that another process offers for `key`, or else `own` and its offer.
///
/// Where processes cannot reach each other, as in separate containers, each keeps its own.
pub(super) fn share(own: File, key: &Key) -> io::Result<(File, Option<Offer>)> {
    own.write_all_at(key, 0)?;
    let metadata = own.metadata()?;
    let digest: String = key.iter().take(16).map(|byte| format!("{byte:02x}")).collect();
    let address = SocketAddr::from_abstract_name(format!("sconce-{}-{}-{digest}", metadata.uid(), metadata.dev()))?;
    for _ in 0..ATTEMPTS {
        match UnixListener::bind_addr(&address) {
            Ok(listener) => {
                let offer = Offer::start(listener, address, &own)?;
                return Ok((own, Some(offer)));
            }
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => {}
            Err(_) => break,
        }
        if let Ok(owner) = UnixStream::connect_addr(&address) {
            return Ok((join(owner, key, metadata.uid()).unwrap_or(own), None));
        }
        thread::sleep(PAUSE);
    }
    Ok((own, None))
}

fn join(mut owner: UnixStream, key: &Key, user: u32) -> Option<File> {
    let mut numbers = [[0; 4]; 2];
    owner.set_read_timeout(Some(PATIENCE)).ok()?;
    owner.read_exact(numbers.as_flattened_mut()).ok()?;
    let [process, descriptor] = numbers.map(u32::from_le_bytes);
    let path = format!("/proc/{process}/fd/{descriptor}");
    // Anyone can take a name, and a descriptor's number is used again once it is closed.
    let is_ours = |file: std::fs::Metadata| file.is_file() && file.nlink() == 0 && file.uid() == user;
    if !std::fs::metadata(&path).is_ok_and(is_ours) {
        return None;
    }
    let file = File::options().read(true).write(true).open(path).ok()?;
    let mut found = Key::default();
    file.read_exact_at(&mut found, 0).ok()?;
    (found == *key && file.metadata().is_ok_and(is_ours)).then_some(file)
}

impl Offer {
    fn start(listener: UnixListener, address: SocketAddr, file: &File) -> io::Result<Self> {
        let numbers = [std::process::id().to_le_bytes(), file.as_raw_fd().to_le_bytes()];
        let withdrawn = Arc::new(AtomicBool::new(false));
        let offer = Self { address, withdrawn: Arc::clone(&withdrawn) };
        thread::Builder::new().name("scratch".into()).spawn(move || {
            while let Ok((mut caller, _)) = listener.accept() {
                if withdrawn.load(Ordering::SeqCst) {
                    break;
                }
                caller.write_all(numbers.as_flattened()).ok();
            }
        })?;
        Ok(offer)
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        self.withdrawn.store(true, Ordering::SeqCst);
        // Wakes the thread, so that it ends.
        UnixStream::connect_addr(&self.address).ok();
    }
}
