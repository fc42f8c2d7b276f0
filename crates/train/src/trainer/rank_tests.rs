//! Training on ranks that are threads. `tests/cli/ranks` has them as processes, on the real engines.

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

use candle_core::{Device, Tensor};
use sconce_fit::{Ranks, Reducer, on_threads};
use sconce_models::source::Hub;
use sconce_models::vision::{Autoencoder, Blueprint, Keep, Noise, Trainable};
use sconce_runtime::parameters::Gradients;
use sconce_runtime::{Error, ErrorKind, Precision, Rng, Runtime, RuntimeOptions};

use crate::Trainer;
use crate::config::Config;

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
    on_threads(2, |ranks, started| {
        let model = model(&ranks, options(Precision::F32));
        let (reducer, guard) = (Reducer::new(&ranks, model.runtime()).unwrap(), model.runtime().guard());
        let noise = vec![Noise::Seeded(Rng::new(0)); ranks.share(5).len()];
        let input = model.prepare(model.upload(&pixels(&ranks)).unwrap(), &noise, true).unwrap();
        let early = reducer.backward(guard, &mut Gradients::new(&model.weights()).unwrap(), |gradients| {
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
        let results = on_threads(3, |ranks, _| {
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
        let last_steps = on_threads(2, |ranks, _| {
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
