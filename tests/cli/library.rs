//! The public API in the hands of a host program, which must get errors where it errs, and must be able to stop the work.

use std::cell::RefCell;
use std::fmt::Debug;

use candle_nn::{VarBuilder, VarMap};
use sconce::candle::{DType, Device, Module, Tensor};
use sconce::generate::{Conversation, Generation, LanguageModel, ModelFiles, Settings};
use sconce::models::qwen3::{Cache, Feed};
use sconce::models::source::Hub;
use sconce::models::vision::{Autoencoder, Blueprint, Noise, Trainable};
use sconce::runtime::protect::{Linear, Protected};
use sconce::runtime::stream::Streamer;
use sconce::runtime::weights::WeightFile;
use sconce::runtime::{Precision, Rng, RuntimeOptions};
use sconce::train::config::Config;
use sconce::train::data::Dataset;
use sconce::train::{Evaluator, Run, Trainer};
use sconce::{Error, ErrorKind, Result, Runtime};

use crate::harness::*;

fn language_model(name: &str) -> LanguageModel {
    let files = ModelFiles::open(&fixture(&format!("qwen3/{name}")), &Hub::from_env()).unwrap();
    files.load(&options(Precision::F32).open().unwrap(), None).unwrap()
}

fn image_model(trainable: Trainable) -> Autoencoder {
    let blueprint = Blueprint::open(&fixture("vision/mae"), &Hub::from_env()).unwrap();
    blueprint.build(&options(Precision::F32).open().unwrap(), trainable, 0).unwrap()
}

fn cancelled() -> Result<()> {
    Err(Error::new(ErrorKind::Cancelled, "enough"))
}

// What a host keeps in its own structs and sends between threads.
const _: () = {
    const fn shared<T: Debug + Send + Sync + 'static>() {}
    const fn sent<T: Send>() {}
    shared::<(Error, Runtime, RuntimeOptions, Linear, Protected<candle_nn::Linear>, WeightFile)>();
    shared::<(Hub, ModelFiles, LanguageModel, Settings, Blueprint, Autoencoder, Config, Dataset)>();
    sent::<(Generation, Conversation, Trainer)>();
};

#[test]
fn a_guarded_linear_takes_what_candles_takes_and_refuses_the_rest() {
    let runtime = options(Precision::F32).open().unwrap();
    let ones = |shape: &[usize], dtype| Tensor::ones(shape, dtype, runtime.device()).unwrap();
    let forward = |weight, bias, x| Linear::new(&runtime, "head", weight, bias).forward(&x).map_err(Error::from);
    let f32s = |shape: &[usize]| ones(shape, DType::F32);

    let counting = Tensor::arange(0f32, 6.0, runtime.device()).unwrap().reshape((3, 2)).unwrap().t().unwrap();
    assert_eq!(floats(&forward(counting.clone(), None, counting).unwrap()), [20.0, 26.0, 26.0, 35.0]);
    assert_eq!(forward(f32s(&[2, 3]), None, f32s(&[0, 3])).unwrap().dims(), [0, 2]);
    assert_eq!(forward(f32s(&[2, 3]), None, ones(&[3], DType::BF16)).unwrap().dtype(), DType::BF16);
    for (weight, bias, x) in [
        (f32s(&[2, 3]), None, f32s(&[4, 5])),
        (f32s(&[2, 3]), None, f32s(&[])),
        (f32s(&[3]), None, f32s(&[4, 3])),
        (f32s(&[2, 3]), Some(f32s(&[5])), f32s(&[4, 3])),
        (f32s(&[2, 3]), None, ones(&[4, 3], DType::U32)),
        (ones(&[2, 3], DType::F64), None, f32s(&[4, 3])),
    ] {
        let error = forward(weight, bias, x).unwrap_err();
        assert!(error.kind() == ErrorKind::Input && error.to_string().contains("head"), "{error:?}");
    }
    assert!(runtime.report().fallbacks.is_empty());
}

#[test]
fn a_guarded_linear_is_named_and_loaded_as_candles_is() {
    let (runtime, variables) = (options(Precision::Bf16).pin_f32("mlp.up").open().unwrap(), VarMap::new());
    let weights = VarBuilder::from_varmap(&variables, DType::F32, runtime.device()).pp("mlp");
    let up = Linear::load_no_bias(&runtime, 3, 5, weights.pp("up")).unwrap();
    let down = Linear::load(&runtime, 5, 2, weights.pp("down")).unwrap();
    assert_eq!((up.weight().dims(), up.bias().is_none()), (&[5, 3][..], true));
    assert_eq!(floats(down.bias().unwrap()), floats(&weights.get(2, "down.bias").unwrap()));
    assert_eq!((variables.all_vars().len(), runtime.report().pinned), (3, vec!["mlp.up".into()]));
}

#[test]
fn a_misused_language_model_returns_errors_and_still_works() {
    let (model, other) = (language_model("tied"), language_model("q4_k_m.gguf"));
    let (mut session, mut cache) = (model.network().session(), Cache::default());
    assert_eq!(session.advance(&mut [], true).err().unwrap().kind(), ErrorKind::Input);
    assert_eq!(model.logprobs(&[]).unwrap_err().kind(), ErrorKind::Input);
    assert_eq!(model.generate(Vec::new(), &Settings::default()).unwrap().count(), 0);

    let logits = session.advance(&mut [Feed { cache: &mut cache, tokens: &[1, 2] }], true).unwrap();
    for error in [logits.row(1).err(), logits.logprob(1, 0).err(), logits.logprob(0, u32::MAX).err()] {
        assert_eq!(error.unwrap().kind(), ErrorKind::Input);
    }
    assert_close(logits.logprob(0, 3).unwrap(), model.logprobs(&[1, 2, 3]).unwrap()[1], 1e-5);
    let error = other.network().session().advance(&mut [Feed { cache: &mut cache, tokens: &[3] }], true).err().unwrap();
    assert!(error.kind() == ErrorKind::Input && error.to_string().contains("another model"), "{error:?}");
}

#[test]
fn a_misused_image_model_returns_input_errors() {
    let (frozen, sandbox, noise) = (image_model(Trainable::Nothing), Sandbox::new(), [Noise::Seeded(Rng::new(0))]);
    let image = vec![0; frozen.image_size().pow(2) * 3];
    let mut trainer = Trainer::new(image_model(Trainable::Everything), &Config::default(), 4).unwrap();
    let mut no_batch = Config::default();
    no_batch.train.batch = 0;
    let mut no_heads = Blueprint::open(&fixture("vision/mae"), &Hub::from_env()).unwrap();
    no_heads.architecture.decoder.heads = 0;
    let errors = [
        frozen.reconstruct(&[], &[]).err(),
        frozen.reconstruct(&image[1..], &noise).err(),
        frozen.reconstruct(&image, &[]).err(),
        frozen.reconstruct(&image, &[Noise::Mask(vec![0.5])]).err(),
        frozen.decode(&Tensor::new(1f32, &Device::Cpu).unwrap()).err(),
        no_heads.load(frozen.runtime()).err(),
        trainer.step(&[], true).err(),
        trainer.step(&image[1..], true).err(),
        Trainer::new(frozen.clone(), &Config::default(), 4).err(),
        Trainer::new(image_model(Trainable::Everything), &no_batch, 4).err(),
        Evaluator::new(&frozen).run(&Dataset::from_files(Vec::new())).err(),
        Run::new(no_batch, sandbox.path("run")).train().err(),
    ];
    for (case, error) in errors.iter().enumerate() {
        assert_eq!(error.as_ref().map(Error::kind), Some(ErrorKind::Input), "case {case}: {error:?}");
    }
    assert_eq!(trainer.step(&image, true).unwrap().step, 1);
}

#[test]
fn an_error_from_a_progress_callback_stops_the_work() {
    let seen = RefCell::new(Vec::new());
    let twice = |done| {
        seen.borrow_mut().push(done);
        if seen.borrow().len() < 2 { Ok(()) } else { cancelled() }
    };
    let (model, inputs) = (|x: &Tensor| x.sqr(), Tensor::ones((100, 1), DType::F32, &Device::Cpu).unwrap());
    let error = Streamer::new(&model, &Device::Cpu).batch(7).on_progress(twice).evaluate(&inputs, &inputs).unwrap_err();
    assert_eq!((error.kind(), seen.take()), (ErrorKind::Cancelled, vec![7, 14]));
    let error = language_model("tied").perplexity(&[5; 100], 10, twice).unwrap_err();
    assert_eq!((error.kind(), seen.take()), (ErrorKind::Cancelled, vec![10, 20]));
    let (model, images) = (image_model(Trainable::Nothing), Dataset::open(fixture("vision/images")).unwrap());
    let error = Evaluator::new(&model).batch(1).on_progress(twice).run(&images).unwrap_err();
    assert_eq!((error.kind(), seen.take()), (ErrorKind::Cancelled, vec![1, 2]));
}

#[test]
fn a_weight_file_names_the_accelerator_that_it_came_from() {
    let saved_on = |name: &str| WeightFile::open(fixture(name)).unwrap().saved_on().map(String::from);
    assert_eq!(saved_on("weights/readable/zip2.pt").as_deref(), Some("cuda:1"));
    assert_eq!(saved_on("vision/rae/model.pt"), None);
}
