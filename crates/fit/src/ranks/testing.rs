//! Ranks as threads of one process, linked by TCP.

use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use candle_core::{Device, Tensor};
use sconce_runtime::Result;
use sconce_runtime::ops::Site;

use super::Ranks;
use super::exchange::Group;
use super::launch::Launch;
use super::reducer::Engine;
use super::worker::{Pending, Worker};

pub(super) const PATIENT: Duration = Duration::from_secs(120);

/// The launch that an environment of `NAME=value` words describes.
pub(super) fn launch(variables: &str) -> Result<Option<Launch>> {
    let pairs = || variables.split(' ').filter_map(|pair| pair.split_once('='));
    Launch::read(|name| pairs().find(|(key, _)| *key == name).map(|(_, value)| value.into()))
}

pub(super) fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

pub(super) fn join(rank: usize, size: usize, port: u16, timeout: Duration) -> Result<Group> {
    let variables = format!("RANK={rank} WORLD_SIZE={size} LOCAL_WORLD_SIZE={size} SCONCE_PORT={port}");
    Group::join(launch(&variables)?.unwrap(), timeout)
}

/// Sums through a second group, on a thread of its own as the real engines do.
struct OverTcp {
    worker: Worker<Ranks>,
    started: Arc<AtomicUsize>,
}

impl Engine for OverTcp {
    fn sum(&self, site: &Site, tensor: Tensor) -> Result<Pending<()>> {
        self.started.fetch_add(1, Ordering::Relaxed);
        let site = site.clone();
        Ok(self.worker.submit(move |ranks| {
            let mut values: Vec<f64> = site.download(&tensor)?.into_iter().map(f64::from).collect();
            ranks.sum(&mut values)?;
            site.copy(&Tensor::from_iter(values.into_iter().map(|sum| sum as f32), &Device::Cpu)?, &tensor)
        }))
    }
}

/// What `work` returns on each of `size` ranks. It is also given the count of sums that its rank has started.
pub fn on_threads<T: Send>(size: usize, work: impl Fn(Ranks, &AtomicUsize) -> T + Sync) -> Vec<T> {
    let (ports, work) = ([free_port(), free_port()], &work);
    let run = move |rank| {
        let [mut group, other] = ports.map(|port| join(rank, size, port, PATIENT).unwrap());
        let worker = Worker::start("test", Instant::now() + PATIENT, || Ok(Ranks::of(other))).unwrap().unwrap();
        let started = Arc::<AtomicUsize>::default();
        group.host_engine = Some(Arc::new(OverTcp { worker, started: started.clone() }));
        work(Ranks::of(group), &started)
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..size).map(|rank| scope.spawn(move || run(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
