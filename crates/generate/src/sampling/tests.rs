use serde_json::{Value, from_value};

use super::*;
use crate::testing::{assert_refused, json_fixture, tiny_tokenizer};

fn sampler(settings: Sampling, prompt: &[u32], seed: u64) -> Sampler {
    Sampler::new(&settings, TokenIds { end: usize::MAX, gaps: Vec::new() }, prompt, Rng::new(seed)).unwrap()
}

fn draw(mut sampler: Sampler, logits: &[f32], count: usize) -> Vec<u32> {
    let next = |_| {
        let token = sampler.sample(logits, None).unwrap().token;
        sampler.accept(token);
        token
    };
    (0..count).map(next).collect()
}

/// As the engine gets it.
fn logprob(logits: &[f32], token: u32) -> f64 {
    let site = crate::testing::in_f32().open().unwrap().site("logits");
    let row = site.upload(logits.to_vec(), (1, logits.len()), sconce_runtime::Precision::F32).unwrap();
    let records = site.pick(&row, &site.shortlist(&row).unwrap(), &[Pick::Token(token)]).unwrap();
    let picked = site.read_picks(&records).unwrap()[0];
    f64::from(picked.choice.unwrap().1) - picked.log_sum
}

fn warm() -> Sampling {
    Sampling { temperature: 1.0, ..Sampling::default() }
}

#[test]
fn distributions_and_logprobs_match_transformers() {
    let fixture = json_fixture("text/distributions.json");
    let [logits, logprobs]: [Vec<f32>; 2] = ["logits", "logprobs"].map(|key| from_value(fixture[key].clone()).unwrap());
    let prompt: Vec<u32> = from_value(fixture["prompt"].clone()).unwrap();
    for case in fixture["cases"].as_array().unwrap() {
        let get =
            |key: &str, off: f32| case["settings"].get(key).and_then(Value::as_f64).map_or(off, |value| value as f32);
        let settings = Sampling {
            temperature: get("temperature", 1.0),
            top_k: get("top_k", 0.0) as usize,
            top_p: get("top_p", 1.0),
            min_p: get("min_p", 0.0),
            repetition_penalty: get("repetition_penalty", 1.0),
            ..Sampling::default()
        };
        let sampler = sampler(settings, &prompt, 0);
        let expected: BTreeMap<u32, f64> = from_value(case["probabilities"].clone()).unwrap();
        let candidates = sampler.candidates(&logits, None);
        assert_eq!(candidates.len(), expected.len(), "{}", case["settings"]);
        for Candidate { token, weight } in &candidates {
            let probability = f64::from(*weight) / filters::total(&candidates);
            assert!((probability / expected[token] - 1.0).abs() <= 1e-5, "{}", case["settings"]);
        }
        let choice = sampler.sample(&logits, None).unwrap();
        assert!((logprob(&logits, choice.token) as f32 - logprobs[choice.token as usize]).abs() <= 2e-6);
    }
}

#[test]
fn a_full_vocabulary_matches_f64_and_a_full_sort() {
    let mut rng = Rng::new(1);
    for spread in [0.1, 3.0, 40.0] {
        let logits: Vec<f32> = (0..151_936).map(|_| spread * rng.normal()).collect();
        let mut sorted = logits.clone();
        sorted.sort_unstable_by(|a, b| b.total_cmp(a));
        let exact = -logits.iter().map(|&logit| (f64::from(logit) - f64::from(sorted[0])).exp()).sum::<f64>().ln();
        let choice = sampler(Sampling::default(), &[], 0).sample(&logits, None).unwrap();
        assert_eq!(logits[choice.token as usize], sorted[0]);
        assert!((logprob(&logits, choice.token) - exact).abs() <= 2e-6, "{choice:?} {exact}");
        let kept = sampler(Sampling { top_k: 20, ..warm() }, &[], 0).candidates(&logits, None);
        assert!(kept.len() == 20 && kept.iter().all(|candidate| logits[candidate.token as usize] >= sorted[19]));
    }
}

#[test]
fn draws_follow_the_probabilities_and_the_seed() {
    let probabilities = [0.1f32, 0.6, 0.0, 0.3];
    let draws = |seed| draw(sampler(warm(), &[], seed), &probabilities.map(f32::ln), 10_000);
    let first = draws(1);
    assert!(first == draws(1) && first != draws(2));
    for (token, p) in (0..).zip(probabilities) {
        let share = first.iter().filter(|&&drawn| drawn == token).count() as f32 / 1e4;
        assert!((share - p).abs() <= 4.0 * (p * (1.0 - p) / 1e4).sqrt(), "{token}: {share}");
    }
}

#[test]
fn presence_and_frequency_count_the_reply_only() {
    let greedy = |settings| draw(sampler(settings, &[0, 0, 0], 0), &[3.0, 1.5, 0.7], 5);
    assert_eq!(greedy(Sampling { presence_penalty: 2.0, ..Sampling::default() }), [0, 1, 0, 0, 0]);
    assert_eq!(greedy(Sampling { frequency_penalty: 1.0, ..Sampling::default() }), [0, 0, 1, 0, 2]);
    assert_eq!(greedy(Sampling { repetition_penalty: 2.5, ..Sampling::default() }), [1, 0, 0, 0, 0]);
}

#[test]
fn a_bias_is_added_once_and_before_the_penalties() {
    let logit_bias = BTreeMap::from([(0, -2.0), (2, 1.5)]);
    let settings = Sampling { logit_bias, repetition_penalty: 1.3, presence_penalty: 0.5, ..Sampling::default() };
    // The scores are 1, 1.5 and 2.2. Once drawn, the last two are 0.65 and 1.19.
    assert_eq!(draw(sampler(settings, &[], 0), &[3.0, 1.5, 0.7], 4), [2, 1, 2, 2]);
}

#[test]
fn ids_with_no_token_are_never_chosen() {
    let tokenizer = tiny_tokenizer();
    let mut logits = [0.0; 320];
    logits[tokenizer.vocab_size()..].fill(50.0);
    for settings in [Sampling::default(), warm(), Sampling { top_k: 1, top_p: 0.0, min_p: 1.0, ..warm() }] {
        let drawn = draw(Sampler::new(&settings, tokenizer.ids().clone(), &[], Rng::new(0)).unwrap(), &logits, 20);
        assert!(drawn.iter().all(|&token| (token as usize) < tokenizer.vocab_size()));
        let gapped = Sampler::new(&settings, TokenIds { end: 3, gaps: vec![0, 2] }, &[], Rng::new(0)).unwrap();
        assert_eq!(draw(gapped, &[9.0, -9.0, 9.0, 9.0], 3), [1, 1, 1]);
    }
}

#[test]
fn extreme_settings_still_choose() {
    assert_eq!(draw(sampler(Sampling { temperature: 1e-45, ..warm() }, &[], 0), &[1.0, 2.0], 3), [1, 1, 1]);
    let rewarding = Sampling { repetition_penalty: f32::MIN_POSITIVE, top_k: usize::MAX, ..warm() };
    assert_eq!(draw(sampler(rewarding, &[0, 99], 0), &[10.0, 20.0], 3), [0, 0, 0]);
}

#[test]
fn bad_logits_and_settings_are_errors() {
    for logits in [&[][..], &[f32::INFINITY, 0.0], &[f32::NEG_INFINITY]] {
        assert_eq!(sampler(Sampling::default(), &[], 0).sample(logits, None).unwrap_err().kind(), ErrorKind::NonFinite);
    }
    assert_refused(Sampling { temperature: f32::NAN, ..warm() }.validate(), "temperature");
    assert_refused(Sampling { top_p: 1.5, ..warm() }.validate(), "top_p");
    assert_refused(Sampling { min_p: -0.1, ..warm() }.validate(), "min_p");
    assert_refused(Sampling { repetition_penalty: 0.0, ..warm() }.validate(), "repetition_penalty");
    assert_refused(Sampling { presence_penalty: 3.0, ..warm() }.validate(), "presence_penalty");
    assert_refused(Sampling { frequency_penalty: f32::INFINITY, ..warm() }.validate(), "frequency_penalty");
}
