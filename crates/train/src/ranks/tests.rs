//! Ranks as threads of one process, linked by TCP. `tests/cli/ranks.rs` has them as processes, on the real engines.

use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use candle_core::{Device, Tensor};
use sconce_models::source::Hub;
use sconce_models::vision::{Autoencoder, Blueprint, Gradients, Keep, Noise, Trainable};
use sconce_runtime::ops::Site;
use sconce_runtime::{ErrorKind, Precision, Rng, Runtime, RuntimeOptions};

use super::launch::tests::launch;
use super::reducer::Engine;
use super::worker::{Pending, Worker};
use super::*;
use crate::Trainer;

const PATIENT: Duration = Duration::from_secs(120);

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

fn join(rank: usize, size: usize, port: u16, timeout: Duration) -> Result<Group> {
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
fn on_ranks<T: Send>(size: usize, work: impl Fn(Ranks, &AtomicUsize) -> T + Sync) -> Vec<T> {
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

#[test]
fn an_error_answers_whatever_the_others_ask_and_only_a_final_one_ends_the_job() {
    on_ranks(3, |ranks, _| {
        let fail_on = |rank, kind| if ranks.rank() == rank { Err(Error::new(kind, "no room")) } else { Ok(()) };
        let error = ranks.together(|| fail_on(2, ErrorKind::OutOfMemory).and_then(|()| ranks.all("text".to_owned())));
        let error = error.unwrap_err();
        assert_eq!((error.kind(), error.to_string().as_str()), (ErrorKind::OutOfMemory, "rank 2: no room"));
        assert_eq!(ranks.all(ranks.share(7)).unwrap(), [0..2, 2..4, 4..7]);

        // Those who would retry must not wait for a rank that has given up.
        let error = ranks.run(|| fail_on(1, ErrorKind::OutOfMemory).and_then(|()| ranks.together(|| ranks.least(1))));
        assert_eq!(error.unwrap_err().kind(), ErrorKind::Failed);
        assert_eq!(ranks.barrier().unwrap_err().to_string(), "rank 1: no room");
        assert!(!ranks.is_cut_off());
    });
}

#[test]
fn a_rank_that_is_absent_silent_or_gone_is_named() {
    let absent = join(0, 2, free_port(), Duration::from_millis(50)).map(drop).unwrap_err();
    assert!(absent.to_string().contains("rank 1 did not join"), "{absent}");

    for (is_gone, words) in [(false, "rank 1 has not answered for 0.2 s"), (true, "rank 1 has gone")] {
        let port = free_port();
        let other = std::thread::spawn(move || join(1, 2, port, PATIENT).unwrap());
        let (mut first, other) = (join(0, 2, port, PATIENT).unwrap(), other.join().unwrap());
        first.timeout = Duration::from_millis(200);
        // So that it leaves without a word.
        other.cut_off(Error::failed("killed"));
        let (first, _other) = (Ranks::of(first), (!is_gone).then_some(other));
        let error = first.barrier().unwrap_err();
        assert!(error.to_string().contains(words) && first.is_cut_off(), "{error}");
    }
}

#[test]
fn a_rank_of_another_job_is_turned_away() {
    let port = free_port();
    let first = std::thread::spawn(move || Ranks::of(join(0, 2, port, PATIENT).unwrap()).all(0).unwrap());
    let refusal = join(1, 3, port, PATIENT).map(drop).unwrap_err();
    assert!(refusal.to_string().contains("not rank 0 of this job"), "{refusal}");
    let seen = Ranks::of(join(1, 2, port, PATIENT).unwrap()).all(1).unwrap();
    assert_eq!([seen, first.join().unwrap()], [[0, 1]; 2]);
}

fn fixture(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/vision").join(name)
}

fn options(precision: Precision) -> RuntimeOptions {
    Runtime::options().device("cpu".parse().unwrap()).precision(precision)
}

fn model(ranks: &Ranks, options: RuntimeOptions) -> Autoencoder {
    let blueprint = Blueprint::open(fixture("mae").to_str().unwrap(), &Hub::from_env()).unwrap();
    blueprint.build(&ranks.open_runtime(options).unwrap(), Trainable::Everything, 0).unwrap()
}

/// This rank's share of five random images.
fn pixels(ranks: &Ranks) -> Vec<u8> {
    let (mut rng, share) = (Rng::new(1), ranks.share(5));
    std::iter::repeat_with(|| rng.bits() as u8).skip(768 * share.start).take(768 * share.len()).collect()
}

#[test]
fn most_buckets_leave_before_the_backward_pass_ends_and_small_tensors_are_summed() {
    on_ranks(2, |ranks, started| {
        let model = model(&ranks, options(Precision::F32));
        let (reducer, guard) = (Reducer::new(&ranks, model.runtime()).unwrap(), model.runtime().guard());
        let noise = vec![Noise::Seeded(Rng::new(0)); ranks.share(5).len()];
        let input = model.prepare(model.upload(&pixels(&ranks)).unwrap(), &noise, true).unwrap();
        let early = reducer.backward(guard, &mut Gradients::new(model.weights()).unwrap(), |gradients| {
            let (prediction, tape) = model.forward(&input, Keep::Activations)?;
            gradients.begin_last_pass();
            model.backward(&input, tape, &model.loss_and_gradient(&input, &prediction, 1.0)?.1, gradients)?;
            Ok(started.load(Ordering::Relaxed))
        });
        assert_eq!((early.unwrap().0, started.load(Ordering::Relaxed)), (7, 9));

        let mine = || Ok(((), vec![Tensor::new(&[1.0, 10.0 * ranks.rank() as f32], &Device::Cpu)?]));
        assert_eq!(reducer.tensors(guard, mine).unwrap().1[0].to_vec1::<f32>().unwrap(), [2.0, 10.0]);
    });
}

/// The losses of four steps, the weights after them and the pins.
fn train(
    ranks: &Ranks,
    options: RuntimeOptions,
    loss: impl crate::Loss + 'static,
) -> (Vec<f64>, Vec<f32>, Vec<String>) {
    let mut config = Config::from_file(fixture("training.toml")).unwrap();
    config.train.batch = 5;
    let mut trainer = Trainer::on_ranks(model(ranks, options), &config, 20, ranks).unwrap();
    trainer.set_loss(Box::new(loss));
    let losses = (0..4).map(|_| trainer.step(&pixels(ranks), true).unwrap().loss).collect();
    (losses, trainer.model().weights().trained().to_vec1().unwrap(), trainer.model().runtime().report().pinned)
}

#[test]
fn whatever_befalls_one_rank_all_keep_the_same_weights_and_follow_one_rank() {
    let squared = |images: &crate::LossInput| (&images.reconstruction - &images.original)?.sqr()?.mean_all();
    let expected = train(&Ranks::default(), options(Precision::F32), squared).0;
    // A kernel's fault, or else what the second call of the loss does.
    for (precision, trouble, tolerance) in [
        (Precision::F32, "none", 1e-5),
        (Precision::F32, "out of memory", 1e-5),
        (Precision::F32, "NaN once", 1e-5),
        (Precision::F16, "overflow", 5e-3),
        (Precision::Bf16, "dtype=bf16,kind=error", 1e-5),
        (Precision::Bf16, "dtype=bf16,kind=wrong,site=*.fc1", 2e-2),
        (Precision::Bf16, "dtype=bf16,kind=nan,site=encoder.*,after=100", 2e-2),
    ] {
        let results = on_ranks(3, |ranks, _| {
            let (trouble, calls) = (if ranks.rank() == 1 { trouble } else { "none" }, AtomicUsize::new(0));
            let loss = move |images: &crate::LossInput| match (calls.fetch_add(1, Ordering::Relaxed), trouble) {
                (1, "out of memory") => Err(Error::new(ErrorKind::OutOfMemory, "no room").into()),
                (1, "NaN once") => squared(images)? * f64::NAN,
                (1 | 2, "overflow") => squared(images)? * 1e9,
                _ => squared(images),
            };
            train(&ranks, trouble.parse().into_iter().fold(options(precision), RuntimeOptions::inject_fault), loss)
        });
        let (losses, _, pins) = &results[0];
        assert!(results.iter().all(|result| *result == results[0]), "{trouble}: the ranks differ");
        assert_eq!(pins.is_empty(), !trouble.contains("kind"), "{trouble}");
        let close = losses.iter().zip(&expected).all(|(got, expected)| (got - expected).abs() <= tolerance * expected);
        assert!(close, "{trouble}: {losses:?} against {expected:?}");
    }
}

#[test]
fn a_failure_on_one_rank_leaves_a_checkpoint_of_the_last_step() {
    // Rank 1 loses its images after unchecked steps, or rank 0 cannot write the sheet of a validation.
    for (validate_every, cause) in [(0, "rank 1: none of the 4 training images"), (4, "rank 0: cannot write")] {
        let folder = tempfile::tempdir().unwrap();
        let run = folder.path().join("run");
        let last_steps = on_ranks(2, |ranks, _| {
            let images = folder.path().join(ranks.rank().to_string());
            std::fs::create_dir(&images).unwrap();
            for name in ["0.png", "1.png", "2.png", "3.png"] {
                std::fs::copy(fixture("images").join(name), images.join(name)).unwrap();
            }
            let mut config = Config::from_file(fixture("training.toml")).unwrap();
            config.model.from = Some(fixture("mae").to_str().unwrap().into());
            config.data.train = Some(images.clone());
            config.data.workers = 1;
            config.data.max_unreadable = Some(1.0);
            config.train.validate_every = crate::config::Span::Steps(validate_every);
            let mut last_step = 0;
            let sabotage = |progress: crate::Progress| {
                let crate::Progress::Stepped { step, .. } = progress else { return };
                last_step = step.step;
                if step.step == 3 && validate_every == 0 && ranks.rank() == 1 {
                    std::fs::rename(&images, folder.path().join("away")).unwrap();
                }
                if step.step == 3 && validate_every > 0 && ranks.is_first() {
                    std::fs::remove_dir_all(run.join("sheets")).unwrap();
                    std::fs::write(run.join("sheets"), "").unwrap();
                }
            };
            let job = crate::Run::new(config, &run).runtime(options(Precision::F32)).ranks(&ranks);
            let error = job.on_progress(sabotage).train().unwrap_err().to_string();
            assert!(error.starts_with(cause) && !ranks.is_cut_off(), "{error}");
            last_step
        });
        assert!(last_steps[0] >= 3 && last_steps[0] == last_steps[1], "{last_steps:?}");
        let newest = crate::checkpoint::newest(&run).unwrap();
        assert!(newest.ends_with(format!("step-{:08}", last_steps[0])), "{newest:?}");
    }
}
