use candle_core::{Device, Tensor};
use sconce_models::source::Hub;
use sconce_runtime::weights::{WeightFile, write_safetensors};
use sconce_runtime::{AttentionMode, Rng};

use super::*;
use crate::testing::*;
use crate::{FinishReason, ModelFiles, Output, Sampling, Settings};

fn options(batch: usize, prefill_chunk: usize, cache_tokens: usize) -> EngineOptions {
    EngineOptions { batch, prefill_chunk: Some(prefill_chunk), cache_tokens: Some(cache_tokens) }
}

/// Runs `work` beside an engine, which must then stop without an error.
fn with_engine<T>(
    model: &LanguageModel,
    options: &EngineOptions,
    work: impl FnOnce(&Client) -> Result<T>,
) -> Result<T> {
    let (engine, client) = model.engine(options)?;
    std::thread::scope(|scope| {
        let engine = scope.spawn(|| engine.run());
        let outcome = work(&{ client });
        engine.join().unwrap().and(outcome)
    })
}

/// Queues all requests before the first pass, so that they meet in one order.
fn together(
    model: &LanguageModel,
    options: &EngineOptions,
    requests: &[(Vec<u32>, Settings)],
) -> (Vec<Result<Output>>, Stats) {
    let (engine, client) = model.engine(options).unwrap();
    let submit = |(prompt, settings): &(Vec<u32>, Settings)| client.submit(prompt.clone(), settings).unwrap();
    let replies: Vec<Reply> = requests.iter().map(submit).collect();
    let stats = engine.stats.clone();
    drop(client);
    let outputs = std::thread::scope(|scope| {
        scope.spawn(|| engine.run().unwrap());
        replies.into_iter().map(Reply::finish).collect()
    });
    (outputs, *stats.lock().unwrap())
}

fn endless(model: &LanguageModel, max_tokens: usize) -> Settings {
    Settings { eos_tokens: Vec::new(), ..greedy(model, max_tokens) }
}

#[track_caller]
fn assert_alike(got: &Output, expected: &Output) {
    assert_eq!((&got.tokens, &got.text), (&expected.tokens, &expected.text));
    assert!(got.logprobs.iter().zip(&expected.logprobs).all(|(got, expected)| (got - expected).abs() <= 1e-3));
}

#[test]
fn requests_from_many_threads_get_transformers_tokens() -> Result<()> {
    let cases = &json_fixture("qwen3/expected.json")["tied"];
    let model = load("tied", in_f32().strict(true))?;
    let ask = |client: &Client| {
        for (prompt, case) in prompts(&model, cases).into_iter().zip(cases.as_array().unwrap()) {
            let output = client.submit(prompt, &greedy(&model, 12)).unwrap().finish().unwrap();
            assert_eq!(output.tokens, numbers::<u32>(&case["tokens"]));
            let close = |(got, expected): (&f32, f32)| (got - expected).abs() <= 2e-3;
            assert!(output.logprobs.iter().zip(numbers(&case["logprobs"])).all(close));
        }
    };
    with_engine(&model, &options(3, 40, 256), |client| {
        std::thread::scope(|scope| (0..6).for_each(|_| drop(scope.spawn(|| ask(client)))));
        Ok(())
    })
}

#[test]
fn preemption_and_shared_pages_change_no_reply() -> Result<()> {
    let mut rng = Rng::new(20);
    for attention in [AttentionMode::Fused, AttentionMode::Eager] {
        let model = load("tied", in_f32().attention(attention).strict(true))?;
        let request = |seed: u64| {
            let mut prompt: Vec<u32> = (0..rng.below(140) as u32).collect();
            prompt.extend((0..1 + rng.below(20)).map(|_| rng.below(300) as u32));
            let sampling = Sampling { temperature: 1.0, presence_penalty: (seed % 2) as f32, ..Sampling::default() };
            let prompt_logprobs = seed.is_multiple_of(5);
            (prompt, Settings { sampling, seed, prompt_logprobs, ..endless(&model, 20 + rng.below(70)) })
        };
        let requests: Vec<_> = (0..12).map(request).collect();
        let (outputs, stats) = together(&model, &options(8, 50, 256), &requests);
        assert!(stats.preemptions > 0 && stats.cached_prompt_tokens > 0, "{stats:?}");
        assert_eq!((stats.running, stats.waiting, stats.used_cache_tokens), (0, 0, 0));
        for (output, (prompt, settings)) in outputs.into_iter().zip(requests) {
            let output = output?;
            let exact = model.logprobs(&[&prompt[..], &output.tokens].concat())?;
            let scored = output.prompt_logprobs.iter().map(|scored| scored.logprob).chain(output.logprobs.clone());
            assert_eq!(output.prompt_logprobs.len(), if settings.prompt_logprobs { prompt.len() - 1 } else { 0 });
            assert!(scored.rev().zip(exact.iter().rev()).all(|(got, exact)| (f64::from(got) - exact).abs() <= 1e-3));
            assert_alike(&output, &model.generate(vec![prompt], &settings)?.finish()?[0]);
        }
    }
    Ok(())
}

#[test]
fn one_prompt_is_read_once_for_all_who_send_it() -> Result<()> {
    let model = load("tied", in_f32())?;
    let requests = vec![((0..257).collect::<Vec<u32>>(), endless(&model, 2)); 4];
    let (outputs, stats) = together(&model, &options(4, 1000, 2048), &requests);
    assert_eq!((stats.prompt_tokens, stats.cached_prompt_tokens), (4 * 257, 3 * 256));
    assert_alike(outputs[3].as_ref().unwrap(), outputs[0].as_ref().unwrap());
    Ok(())
}

#[test]
fn a_dropped_or_cancelled_request_gives_its_place_and_its_pages_up() -> Result<()> {
    let model = load("tied", in_f32())?;
    with_engine(&model, &options(1, 64, 8192), |client| {
        let cancellable = endless(&model, 8000);
        let mut first = client.submit(vec![1], &endless(&model, 8000))?;
        let mut second = client.submit(vec![2], &cancellable)?;
        let third = client.submit(vec![3], &endless(&model, 3))?;
        first.next().transpose()?;
        drop(first);
        second.next().transpose()?;
        cancellable.cancel.store(true, std::sync::atomic::Ordering::Relaxed);
        assert_eq!(second.finish().unwrap_err().kind(), ErrorKind::Cancelled);
        assert_eq!(third.finish()?.tokens.len(), 3);
        assert!(client.stats().generated_tokens < 8000 && client.stats().used_cache_tokens == 0);
        Ok(())
    })
}

#[test]
fn a_reply_ends_with_the_cache_and_a_longer_prompt_is_refused() -> Result<()> {
    let model = load("tied", in_f32())?;
    with_engine(&model, &options(2, 64, 64), |client| {
        assert_refused(client.submit(vec![1; 64], &endless(&model, 1)), "the cache holds 64");
        let output = client.submit(vec![1; 60], &endless(&model, 99))?.finish()?;
        assert_eq!((output.tokens.len(), output.finish_reason), (4, Some(FinishReason::Length)));
        Ok(())
    })
}

#[test]
fn a_prompt_that_overflows_fails_alone() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    for name in ["config.json", "tokenizer.json", "tokenizer_config.json"] {
        std::fs::copy(fixture("qwen3/untied").join(name), folder.path().join(name)).unwrap();
    }
    let file = WeightFile::open(fixture("qwen3/untied"))?;
    let mut tensors = Vec::new();
    for name in file.tensors().iter().map(|tensor| tensor.name.clone()) {
        let mut values = file.load(&name, &Device::Cpu)?;
        if name.contains("embed_tokens") {
            values = Tensor::cat(&[(values.narrow(0, 0, 1)? * f64::NAN)?, values.narrow(0, 1, 319)?], 0)?;
        }
        tensors.push((name, values));
    }
    write_safetensors(folder.path().join("model.safetensors"), &tensors, &[])?;
    let model = ModelFiles::open(folder.path().to_str().unwrap(), &Hub::from_env())?.load(&in_f32().open()?, None)?;

    let requests = [vec![5, 6], vec![5, 0, 6], vec![7]].map(|prompt| (prompt, endless(&model, 4)));
    let (outputs, _) = together(&model, &options(3, 64, 512), &requests);
    assert_eq!(outputs[1].as_ref().unwrap_err().kind(), ErrorKind::NonFinite);
    for index in [0, 2] {
        let (prompt, settings) = &requests[index];
        assert_alike(outputs[index].as_ref().unwrap(), &model.generate(vec![prompt.clone()], settings)?.finish()?[0]);
    }
    Ok(())
}

#[test]
fn running_out_of_memory_shrinks_the_cache_and_drops_only_what_no_longer_fits() -> Result<()> {
    let model = load("tied", in_f32())?;
    let (mut engine, client) = model.engine(&options(2, 512, 512))?;
    let short = client.submit(vec![7; 20], &endless(&model, 8))?;
    let long = client.submit(vec![8; 400], &endless(&model, 8))?;
    engine.obey_all();
    engine.step()?;
    engine.recover(Error::new(ErrorKind::OutOfMemory, "as a pass would say"), &BTreeMap::new())?;
    while engine.has_work() {
        engine.step()?;
    }
    engine.deliver();
    assert_eq!((engine.memory.tokens(), long.finish().unwrap_err().kind()), (384, ErrorKind::OutOfMemory));
    assert_alike(&short.finish()?, &model.generate(vec![vec![7; 20]], &endless(&model, 8))?.finish()?[0]);
    Ok(())
}

#[test]
fn a_failure_of_the_engine_reaches_every_request() -> Result<()> {
    let model = load("tied", in_f32().inject_fault("dtype=all,kind=wrong,after=40".parse()?))?;
    let (engine, client) = model.engine(&options(1, 64, 512))?;
    let replies = [client.submit(vec![1], &endless(&model, 99))?, client.submit(vec![2], &endless(&model, 99))?];
    assert_eq!(engine.run().unwrap_err().kind(), ErrorKind::NoSafeRoute);
    assert_eq!(replies.map(|reply| reply.finish().unwrap_err().kind()), [ErrorKind::NoSafeRoute; 2]);
    assert_eq!(client.submit(vec![1], &endless(&model, 1))?.finish().unwrap_err().kind(), ErrorKind::Cancelled);
    Ok(())
}

#[test]
fn no_probe_is_left_after_the_warm_up() -> Result<()> {
    let model = load("tied", sconce_runtime::Runtime::options())?;
    let (mut engine, client) = model.engine(&options(9, 256, 4096))?;
    engine.warm_up()?;
    let waited = model.network().runtime().report().probe_seconds;
    let settings = |index| Settings { prompt_logprobs: index == 3, ..endless(&model, index) };
    let replies: Vec<_> =
        (1..12).map(|index| client.submit(vec![index as u32; index * index], &settings(index))).collect();
    drop(client);
    std::thread::scope(|scope| {
        scope.spawn(|| engine.run().unwrap());
        replies.into_iter().try_for_each(|reply| reply?.finish().map(drop))
    })?;
    assert_eq!(model.network().runtime().report().probe_seconds, waited);
    Ok(())
}
