//! Whole models against transformers, healthy and with faults.

use std::sync::atomic::Ordering;

use sconce_models::qwen3::{Cache, Feed, Quantisation};
use sconce_models::source::Hub;
use sconce_runtime::{AttentionMode, ErrorKind, Precision, Result, Rng, Runtime, RuntimeOptions, Simd};
use serde_json::Value;

use crate::testing::*;
use crate::*;

/// Returns the largest error of a log-probability.
#[track_caller]
fn assert_as_transformers(model: &LanguageModel, cases: &Value, settings: &Settings, label: &str) -> f32 {
    assert_as_transformers_within(2e-3, model, cases, settings, label)
}

#[track_caller]
fn assert_as_transformers_within(
    tolerance: f32,
    model: &LanguageModel,
    cases: &Value,
    settings: &Settings,
    label: &str,
) -> f32 {
    let outputs = model.generate(prompts(model, cases), settings).unwrap().finish().unwrap();
    let mut worst = 0f32;
    for (output, case) in outputs.iter().zip(cases.as_array().unwrap()) {
        assert_eq!(output.prompt_tokens, numbers::<u32>(&case["prompt_tokens"]), "{label}");
        assert_eq!(output.tokens, numbers::<u32>(&case["tokens"]), "{label}");
        assert_eq!(output.text, case["text"], "{label}");
        for (got, expected) in output.logprobs.iter().zip(numbers::<f32>(&case["logprobs"])) {
            assert!((got - expected).abs() <= tolerance, "{label}: {got} is not {expected}");
            worst = worst.max((got - expected).abs());
        }
    }
    worst
}

/// That of the log-probabilities which `model` gives to transformers' replies.
fn largest_error(model: &LanguageModel, cases: &Value) -> Result<f32> {
    let mut errors = Vec::new();
    for case in cases.as_array().unwrap() {
        let scored = model.logprobs(&[numbers::<u32>(&case["prompt_tokens"]), numbers(&case["tokens"])].concat())?;
        let expected = numbers::<f64>(&case["logprobs"]);
        errors.extend(scored.iter().rev().zip(expected.iter().rev()).map(|(got, expected)| (got - expected).abs()));
    }
    Ok(errors.into_iter().max_by(f64::total_cmp).unwrap() as f32)
}

#[test]
fn every_model_matches_transformers_batched_and_single_fused_and_eager() -> Result<()> {
    let portable = in_f32().simd(Simd::None);
    let ways = [in_f32(), in_f32().attention(AttentionMode::Eager), in_f32().simd(Simd::Avx2), portable];
    for (name, cases) in json_fixture("qwen3/expected.json").as_object().unwrap() {
        for options in &ways {
            let model = load(name, options.clone().strict(true))?;
            let worst = [(4, None), (1, None), (3, Some(7))].map(|(batch, prefill_chunk)| {
                assert_as_transformers(&model, cases, &Settings { batch, prefill_chunk, ..greedy(&model, 12) }, name)
            });
            println!("{name}: {worst:?}");
        }
    }
    Ok(())
}

#[test]
fn bf16_at_4096_positions_is_as_close_to_f32_as_transformers_is() -> Result<()> {
    let expected = json_fixture("qwen3/long_context.json");
    let (tokens, exact) = (numbers::<u32>(&expected["tokens"]), numbers::<f64>(&expected["f32"]));
    let errors = |precision| {
        let logprobs = load("tied", Runtime::options().precision(precision).strict(true))?.logprobs(&tokens)?;
        Ok::<Vec<f64>, sconce_runtime::Error>(
            logprobs.iter().rev().zip(exact.iter().rev()).map(|(a, b)| (a - b).abs()).collect(),
        )
    };
    let (wide, narrow) = (errors(Precision::F32)?, errors(Precision::Bf16)?);
    let ours = (narrow.iter().map(|error| error * error).sum::<f64>() / narrow.len() as f64).sqrt();
    println!("f32 at most {:e}, bf16 {ours}", wide.iter().copied().fold(0.0, f64::max));
    assert!(wide.iter().all(|error| *error <= 2e-3));
    assert!(ours <= 1.5 * expected["bf16_rms_error"].as_f64().unwrap(), "{ours}");
    Ok(())
}

#[test]
fn a_broken_type_gives_the_f32_result() -> Result<()> {
    let expected = json_fixture("qwen3/expected.json");
    for (precision, name) in [(Precision::Bf16, "nf4"), (Precision::F16, "moe"), (Precision::Bf16, "q4_k_m.gguf")] {
        // A GPU steps down to TF32, which must be as close to f32 as healthy bf16 is.
        let in_bf16 = load(name, Runtime::options().precision(Precision::Bf16))?;
        let on_cpu = in_bf16.network().runtime().device().is_cpu();
        let tolerance = if on_cpu { 2e-3 } else { largest_error(&in_bf16, &expected[name])? };
        for kind in ["error", "wrong", "nan"] {
            // With a site or a delay the start-up probe passes, and each module has to find out for itself.
            for scope in ["", ",site=*", ",after=0"] {
                let fault = format!("dtype={precision},kind={kind}{scope}");
                let model = load(name, Runtime::options().precision(precision).inject_fault(fault.parse()?))?;
                assert_as_transformers_within(tolerance, &model, &expected[name], &greedy(&model, 12), &fault);
                assert!(!model.network().runtime().report().pinned.is_empty(), "{fault}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_fault_at_one_site_or_size_pins_only_that() -> Result<()> {
    let down = ["model.layers.0.mlp.down_proj", "model.layers.1.mlp.down_proj"];
    let out = ["model.layers.0.self_attn.o_proj", "model.layers.1.self_attn.o_proj"];
    for (scope, pinned) in
        [("site=*.1.mlp.down_proj", vec![down[1]]), ("min-k=128", vec![down[0], out[0], down[1], out[1]])]
    {
        let fault = format!("dtype=bf16,kind=wrong,{scope}").parse()?;
        let model = load("tied", Runtime::options().precision(Precision::Bf16).inject_fault(fault))?;
        model.generate(vec![vec![1, 2, 3]], &greedy(&model, 3))?.finish()?;
        assert_eq!(model.network().runtime().report().pinned, pinned);
    }
    let model = load("tied", Runtime::options().inject_fault("dtype=all,kind=wrong,site=lm_head".parse()?))?;
    assert_eq!(model.generate(vec![vec![1]], &greedy(&model, 3))?.finish().unwrap_err().kind(), ErrorKind::NoSafeRoute);
    Ok(())
}

#[test]
fn no_token_from_a_late_fault_is_handed_out() -> Result<()> {
    let cases = &json_fixture("qwen3/expected.json")["tied"];
    for kind in ["wrong", "nan", "error"] {
        for after in [20, 47, 70] {
            let fault = format!("dtype=bf16,kind={kind},after={after}");
            let model = load("tied", Runtime::options().precision(Precision::Bf16).inject_fault(fault.parse()?))?;
            let prompt = prompts(&model, cases).swap_remove(1);
            let tokens = numbers::<u32>(&cases[1]["tokens"]);
            let settings = Settings { eos_tokens: vec![tokens[7]], ..greedy(&model, 99) };
            let output = model.generate(vec![prompt], &settings)?.finish()?.remove(0);
            assert_eq!(output.tokens, tokens[..8], "{fault}");
            let close = |(got, expected): (&f32, f32)| (got - expected).abs() <= 0.1;
            assert!(output.logprobs.iter().zip(numbers(&cases[1]["logprobs"])).all(close), "{fault}");
            assert!(!model.network().runtime().report().fallbacks.is_empty(), "{fault}");
        }
    }
    Ok(())
}

#[test]
fn one_wrong_value_in_any_linear_product_changes_no_bit_of_a_reply() -> Result<()> {
    flips_change_nothing(4)
}

#[test]
#[ignore = "takes a minute"]
fn two_hundred_wrong_values_change_no_bit_of_a_reply() -> Result<()> {
    flips_change_nothing(25)
}

/// So many for each of four models in two types.
fn flips_change_nothing(count: usize) -> Result<()> {
    let mut rng = Rng::new(19);
    for name in ["tied", "int8", "moe", "q8_0.gguf"] {
        for precision in [Precision::F32, Precision::Bf16] {
            let reply = |options: RuntimeOptions| -> Result<_> {
                let model = load(name, options.precision(precision))?;
                let settings = Settings { eos_tokens: Vec::new(), ..greedy(&model, 12) };
                let outputs = model.generate(vec![vec![1, 2, 3, 4, 5], vec![6, 7]], &settings)?.finish()?;
                Ok((outputs, model.network().runtime().report().fallbacks))
            };
            let (healthy, _) = reply(Runtime::options().strict(true))?;
            for _ in 0..count {
                let fault = format!("dtype=all,kind=flip,after={}", rng.below(120));
                let (outputs, fallbacks) = reply(Runtime::options().inject_fault(fault.parse()?))?;
                assert!(
                    matches!(&fallbacks[..], [only] if only.from == "a wrong product"),
                    "{name}, {fault}: {fallbacks:?}"
                );
                assert_eq!(outputs, healthy, "{name}, {fault}");
            }
        }
    }
    Ok(())
}

#[test]
fn the_dispatch_counts_every_product() -> Result<()> {
    for (options, asks_for_eager) in [(in_f32(), false), (in_f32().attention(AttentionMode::Eager), true)] {
        let model = load("tied", options)?;
        let runtime = model.network().runtime();
        // A size that a GPU does not pad.
        model.generate(vec![vec![5; 8]], &greedy(&model, 4))?.finish()?;
        // Eager attention, the only kind that a GPU has in f32, also multiplies the prompt's masked half.
        let masked = if asks_for_eager || !runtime.device().is_cpu() { 7 * 8 / 2 } else { 0 };
        let (tokens, keys_seen) = (11, 11 * 12 / 2 + masked);
        let layer = tokens * 2 * 64 * (256 + 128 + 3 * 128) + keys_seen * 4 * 128;
        // The last feed-forward takes only the last of the prompt's tokens.
        let skipped = 7 * 2 * 64 * 3 * 128;
        assert_eq!(runtime.flops(), 2 * layer - skipped + 4 * 2 * 64 * 320);
    }
    Ok(())
}

#[test]
fn the_shortlist_draws_what_the_whole_row_draws() -> Result<()> {
    let (runtime, mut rng) = (in_f32().open()?, Rng::new(0));
    let site = runtime.site("logits");
    let ids = tokenizer::TokenIds { end: 2990, gaps: (0..500).map(|gap| 5 * gap).collect() };
    let penalised =
        Sampling { temperature: 0.8, top_k: 20, top_p: 0.9, repetition_penalty: 1.3, ..Sampling::default() };
    let logit_bias = (0..3000).step_by(3).map(|token| (token, -1.0)).collect();
    for settings in [Sampling::default(), Sampling { presence_penalty: 1.5, logit_bias, ..penalised }] {
        let [mut short, mut whole] = [(); 2].map(|()| Sampler::new(&settings, ids.clone(), &[7], Rng::new(1)).unwrap());
        let (logits, mut answered): (Vec<f32>, _) = ((0..3000).map(|_| 2.0 * rng.normal()).collect(), 0);
        let list =
            site.read_shortlists(&site.shortlist(&site.upload(logits.clone(), (1, 3000), Precision::F32)?)?)?;
        for _ in 0..200 {
            let choice = short.sample_shortlist(&list[0], None).inspect(|_| answered += 1);
            let choice = choice.map_or_else(|| short.sample(&logits, None), Ok)?;
            assert_eq!(choice, whole.sample(&logits, None)?);
            short.accept(choice.token);
            whole.accept(choice.token);
        }
        assert!(answered > 20);
    }
    Ok(())
}

#[test]
fn replies_end_at_a_stop_string_and_at_the_context() -> Result<()> {
    let (model, case) = (load("tied", in_f32())?, &json_fixture("qwen3/expected.json")["tied"][0]);
    let settings = Settings { stop_strings: vec!["Aon".into()], ..greedy(&model, 12) };
    let output = model.generate(vec![numbers(&case["prompt_tokens"])], &settings)?.finish()?.remove(0);
    let before = case["text"].as_str().unwrap().split("Aon").next().unwrap();
    assert_eq!((output.text.as_str(), output.finish_reason), (before, Some(FinishReason::Stop)));

    // Its context is 512, so the cache also has to grow.
    let model = load("yarn", in_f32())?;
    let settings = Settings { eos_tokens: Vec::new(), ..greedy(&model, 999) };
    let output = model.generate(vec![(0..250).collect()], &settings)?.finish()?.remove(0);
    assert_eq!((output.tokens.len(), output.finish_reason), (262, Some(FinishReason::Length)));
    let rescored = model.logprobs(&[output.prompt_tokens, output.tokens].concat())?;
    assert!(rescored[249..].iter().zip(output.logprobs).all(|(a, b)| (a - f64::from(b)).abs() <= 1e-3));
    Ok(())
}

#[test]
fn a_conversation_reuses_its_cache_and_survives_a_cancelled_reply() -> Result<()> {
    let model = load("tied", in_f32())?;
    let (settings, runtime) = (greedy(&model, 6), model.network().runtime());
    let mut conversation = model.conversation(Chat::new([Message::system("the lamp on the wall ".repeat(80))]));
    let first =
        conversation.reply(Message::user("light"), &settings, |_| settings.cancel.store(true, Ordering::Relaxed))?;
    assert_eq!((first.tokens.len(), first.finish_reason), (1, None));
    settings.cancel.store(false, Ordering::Relaxed);

    let before = runtime.flops();
    let second = conversation.reply(Message::user("night"), &settings, |_| ())?;
    let reusing = runtime.flops() - before;
    let fresh = model.generate(vec![second.prompt_tokens.clone()], &settings)?.finish()?.remove(0);
    assert_eq!((&second.tokens, conversation.chat().messages.len()), (&fresh.tokens, 5));
    assert!(3 * reusing < runtime.flops() - before - reusing);
    Ok(())
}

#[test]
fn a_full_conversation_forgets_its_oldest_turns_and_keeps_its_system_prompt() -> Result<()> {
    let model = load("yarn", in_f32())?;
    let settings = greedy(&model, 20);
    let mut conversation = model.conversation(Chat::new([Message::system("the lamp")]));
    let mut dropped = 0;
    for turn in 0..12 {
        let message = Message::user(format!("{turn} {}", "1".repeat(60)));
        dropped += conversation.make_room(&message, &settings)?;
        assert!(conversation.reply(message, &settings, |_| ())?.prompt_tokens.len() <= 512 - 20);
    }
    let kept = conversation.chat().messages.clone();
    assert!(dropped > 0 && kept.len() == 1 + 2 * (12 - dropped), "{dropped}");
    assert!(kept[0].role() == "system" && kept[1].content().starts_with(&format!("{dropped} ")));
    assert_refused(conversation.make_room(&Message::user("1".repeat(600)), &settings), "context of 512");
    assert_eq!(conversation.chat().messages, kept);
    Ok(())
}

#[test]
fn passes_without_checks_are_named_when_a_fault_is_found() -> Result<()> {
    let notices = std::sync::Arc::new(std::sync::Mutex::new(String::new()));
    let heard = notices.clone();
    let options = Runtime::options().precision(Precision::Bf16).inject_fault("dtype=bf16,kind=wrong,after=15".parse()?);
    let model = load("tied", options.on_notice(move |notice| heard.lock().unwrap().push_str(notice)))?;
    let mut session = model.network().session();
    let mut cache = Cache::default();
    for spot_check in [false, false, false, true] {
        session.advance(&mut [Feed { cache: &mut cache, tokens: &[5] }], spot_check)?;
    }
    assert!(notices.lock().unwrap().contains("the 3 passes before this fault"), "{notices:?}");
    Ok(())
}

#[test]
fn bad_input_is_refused_before_any_work() -> Result<()> {
    let model = load("yarn", in_f32())?;
    assert_refused(model.files().encode_raw(""), "empty");
    assert_refused(model.files().encode(""), "empty");
    assert_refused(model.files().encode_raw(&"1".repeat(513)), "context of 512");
    assert_refused(model.generate(vec![vec![1], vec![320]], &Settings::default()), "vocabulary");
    assert_refused(model.generate(vec![vec![1]], &greedy(&model, 0)), "max_tokens");
    assert_refused(load("nf4 --quant int8", in_f32()), "nf4 already");
    assert_refused(load("tied", in_f32().pin_f32("*.q_proj")), "matches no module");
    assert_eq!(model.network().runtime().flops(), 0);
    Ok(())
}

#[test]
#[ignore = "needs the Hub"]
fn smollm2_matches_transformers_and_bitsandbytes() -> Result<()> {
    let (files, expected) = (ModelFiles::open(SMOLLM2, &Hub::from_env())?, json_fixture("smollm2/expected.json"));
    let text = files.tokenizer().encode(&std::fs::read_to_string(fixture("smollm2/perplexity.txt")).unwrap())?;
    let figures =
        [(None, "f32", 1e-4), (Some(Quantisation::Nf4), "nf4", 0.02), (Some(Quantisation::Int8), "llm_int8", 0.02)];
    for (quantisation, name, tolerance) in figures {
        let model = files.load(&in_f32().strict(true).open()?, quantisation)?;
        if quantisation.is_none() {
            println!("{:e}", assert_as_transformers(&model, &expected["cases"], &greedy(&model, 16), SMOLLM2));
        }
        let ours = model.perplexity(&text, 512, |_| Ok(()))?.perplexity;
        println!("{name}: {ours}");
        assert!((ours / expected["perplexity"][name].as_f64().unwrap() - 1.0).abs() <= tolerance, "{name}: {ours}");
    }
    Ok(())
}
