//! The link between ranks that MPI does not connect: a socket from each to rank 0.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use sconce_runtime::{Error, Result};

use super::exchange::{GRACE, Link};
use super::launch::Launch;

/// Between looks for a rank that has not come yet.
const PAUSE: Duration = Duration::from_millis(20);
/// How long a caller has to say who it is, and the most that it may say.
const GREETING_TIME: Duration = Duration::from_secs(5);
const GREETING_BYTES: u64 = 1024;

/// The socket to each rank that this one talks to.
pub(super) struct Tcp(Vec<Option<TcpStream>>);

impl Tcp {
    pub(super) fn meet(launch: &Launch, timeout: Duration) -> Result<Self> {
        let host = launch.host.as_deref().ok_or_else(|| {
            Error::input("the ranks do not know where to meet: set MASTER_ADDR to the name of rank 0's machine")
        })?;
        let unknown =
            |cause: &dyn std::fmt::Display| Error::input(format!("cannot find rank 0's machine {host}: {cause}"));
        let addresses = (host, launch.port).to_socket_addrs().map_err(|cause| unknown(&cause))?;
        let address = addresses.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| unknown(&"it has no address"))?;
        if launch.rank > 0 {
            return call(launch, address, timeout).map(|stream| Self(vec![Some(stream)]));
        }
        // A machine's own name may stand for its loopback address there, and for another everywhere else.
        let interface = match address.ip() {
            ip if ip.is_loopback() && (host == "localhost" || host.parse::<IpAddr>().is_ok()) => ip,
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        admit(launch, SocketAddr::new(interface, launch.port), timeout).map(Self)
    }

    fn stream(&self, rank: usize) -> io::Result<&TcpStream> {
        self.0.get(rank).and_then(Option::as_ref).ok_or(ErrorKind::NotConnected.into())
    }
}

/// The same for all ranks of a job, and for no other job.
fn greeting(launch: &Launch) -> String {
    format!("sconce {}, job {:?} of {} ranks, rank ", env!("CARGO_PKG_VERSION"), launch.job, launch.size)
}

fn admit(launch: &Launch, address: SocketAddr, timeout: Duration) -> Result<Vec<Option<TcpStream>>> {
    let unusable = |cause| {
        Error::failed(format!("rank 0 cannot listen on {address}: {cause}")).advise("Set SCONCE_PORT to a free port")
    };
    let listener = TcpListener::bind(address).map_err(unusable)?;
    listener.set_nonblocking(true).map_err(unusable)?;
    let (mut streams, deadline) = (Vec::from_iter((0..launch.size).map(|_| None)), Instant::now() + timeout);
    while let Some(missing) = (1..launch.size).find(|rank| streams[*rank].is_none()) {
        if Instant::now() > deadline {
            return Err(Error::failed(format!("rank {missing} did not join in {} s", timeout.as_secs_f64())));
        }
        let Ok((stream, _)) = listener.accept() else {
            std::thread::sleep(PAUSE);
            continue;
        };
        let welcome = || {
            stream.set_nonblocking(false).and_then(|()| stream.set_nodelay(true)).ok()?;
            let deadline = Instant::now() + GREETING_TIME;
            let text = String::from_utf8(read(&stream, GREETING_BYTES, deadline).ok()?).ok()?;
            let rank: usize = text.strip_prefix(&greeting(launch))?.parse().ok()?;
            (rank > 0 && streams.get(rank)?.is_none() && write(&stream, &[], deadline).is_ok()).then_some(rank)
        };
        if let Some(rank) = welcome() {
            streams[rank] = Some(stream);
        }
    }
    Ok(streams)
}

fn call(launch: &Launch, address: SocketAddr, timeout: Duration) -> Result<TcpStream> {
    let deadline = Instant::now() + timeout + GRACE;
    let stream = loop {
        match TcpStream::connect_timeout(&address, GREETING_TIME) {
            // A call to a free port on one's own machine can be given that very port, and reach itself.
            Ok(stream) if stream.local_addr().ok() != Some(address) => break stream,
            Err(cause) if Instant::now() > deadline => {
                let seconds = timeout.as_secs_f64();
                return Err(Error::failed(format!("rank 0 did not answer at {address} in {seconds} s: {cause}")));
            }
            _ => std::thread::sleep(PAUSE),
        }
    };
    let text = format!("{}{}", greeting(launch), launch.rank);
    let welcomed = stream.set_nodelay(true).and_then(|()| write(&stream, text.as_bytes(), deadline));
    welcomed.and_then(|()| read(&stream, 0, deadline)).map(|_| stream).map_err(|_| {
        Error::failed(format!("what listens at {address} is not rank 0 of this job, or has this rank already"))
            .advise("Set SCONCE_PORT to a free port")
    })
}

/// Sockets take no timeout of zero.
fn time_left(deadline: Instant) -> Option<Duration> {
    Some(deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1)))
}

fn write(mut stream: &TcpStream, message: &[u8], deadline: Instant) -> io::Result<()> {
    stream.set_write_timeout(time_left(deadline))?;
    stream.write_all(&[&(message.len() as u64).to_le_bytes(), message].concat())
}

fn read(mut stream: &TcpStream, longest: u64, deadline: Instant) -> io::Result<Vec<u8>> {
    let (mut header, mut message) = ([0; 8], Vec::new());
    stream.set_read_timeout(time_left(deadline))?;
    stream.read_exact(&mut header)?;
    let len = u64::from_le_bytes(header);
    if len > longest {
        return Err(ErrorKind::InvalidData.into());
    }
    let found = stream.take(len).read_to_end(&mut message)?;
    if found as u64 == len { Ok(message) } else { Err(ErrorKind::UnexpectedEof.into()) }
}

fn in_time<T>(outcome: io::Result<T>) -> Result<Option<T>> {
    match outcome {
        Ok(value) => Ok(Some(value)),
        Err(cause) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => Ok(None),
        Err(cause) if cause.kind() == ErrorKind::UnexpectedEof => Err(Error::failed("its connection closed")),
        Err(cause) => Err(Error::failed(cause)),
    }
}

impl Link for Tcp {
    fn send(&self, to: usize, message: Vec<u8>, deadline: Instant) -> Result<Option<()>> {
        in_time(self.stream(to).and_then(|stream| write(stream, &message, deadline)))
    }

    fn receive(&self, from: usize, deadline: Instant) -> Result<Option<Vec<u8>>> {
        in_time(self.stream(from).and_then(|stream| read(stream, u64::MAX, deadline)))
    }
}
