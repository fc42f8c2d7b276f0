use candle_core::quantized::gguf_file;
use sconce_runtime::gguf::Gguf;
use serde_json::json;

use super::*;
use crate::testing::*;

/// The tokenizer of a GGUF file that holds the vocabulary of `json`.
fn through_gguf(json: &Value, pre: &str) -> Result<Tokenizer> {
    use gguf_file::Value::{Array, I32, String};
    let tokenizer = Tokenizer::from_json(json)?;
    let ids = 0..tokenizer.vocab_size() as u32;
    let tokens = ids.clone().map(|id| String(tokenizer.shared.encoder.id_to_token(id).unwrap()));
    let types = ids.map(|id| I32(tokenizer.shared.added.get(&id).map_or(1, |token| if token.special { 3 } else { 4 })));
    let merges = json["model"]["merges"].as_array().unwrap().iter().map(|merge| match merge.as_str() {
        Some(pair) => String(pair.into()),
        None => String(format!("{} {}", merge[0].as_str().unwrap(), merge[1].as_str().unwrap())),
    });
    let metadata = [
        ("tokenizer.ggml.model", &String("gpt2".into())),
        ("tokenizer.ggml.pre", &String(pre.into())),
        ("tokenizer.ggml.tokens", &Array(tokens.collect())),
        ("tokenizer.ggml.token_type", &Array(types.collect())),
        ("tokenizer.ggml.merges", &Array(merges.collect())),
    ];
    let mut bytes = std::io::Cursor::new(Vec::new());
    gguf_file::write(&mut bytes, &metadata, &[])?;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes.into_inner()).unwrap();
    Tokenizer::from_gguf(&Gguf::open(&file)?)
}

fn from_folder(folder: impl AsRef<Path>) -> Result<Tokenizer> {
    let source = source(folder);
    Tokenizer::from_source(&source, &TokenizerConfig::read(&source)?, &mut Vec::new())
}

/// Random joins of what makes a word depend on its neighbours, with a run longer than a piece now and then.
fn awkward_text(bytes: usize) -> String {
    let parts = [
        "the",
        " lamp",
        "on",
        "'s",
        "'",
        "ll",
        " ",
        "  ",
        "\n",
        "\r\n",
        "\t",
        "\u{a0}",
        "1",
        "234",
        ".",
        "<|",
        "|>",
        "e",
        "\u{301}",
        "\u{323}",
        "\u{344}",
        "\u{1100}",
        "\u{1161}",
        "灯",
        "。",
        "🕯",
        "<|im_end|>",
        "<think>",
        "<|im_",
    ];
    let mut rng = sconce_runtime::Rng::new(0);
    let mut text = String::new();
    while text.len() < bytes {
        let times = if rng.below(1000) == 0 { rng.below(1500) } else { 1 };
        text += &parts[rng.below(parts.len())].repeat(times);
    }
    text
}

#[track_caller]
fn assert_pieces_give_the_whole(json: &Value, text: &str) {
    let whole = tokenizers::Tokenizer::deserialize(json).unwrap().encode_fast(text, true).unwrap();
    let ids = Tokenizer::from_json(json).unwrap().encode(text).unwrap();
    assert!(ids == whole.get_ids(), "{} {}", json["normalizer"], json["pre_tokenizer"]);
}

#[test]
fn pieces_give_the_ids_of_the_whole_text() {
    use super::pipeline::Pipeline;
    let text = awkward_text(60_000);
    let tiny = json_fixture("qwen3/tied/tokenizer.json");
    assert_pieces_give_the_whole(&tiny, &text);
    for (pipeline, add_prefix_space) in [(Pipeline::SmolLm, false), (Pipeline::Gpt2, true)] {
        let mut json = tiny.clone();
        json["pre_tokenizer"] = pipeline.json(add_prefix_space)["pre_tokenizer"].take();
        json["normalizer"] = Value::Null;
        assert_pieces_give_the_whole(&json, &text);
    }

    // As in Llama 3, digits go in threes and a text has a BOS. The added tokens also take the space around them.
    let mut json: Value = serde_json::from_str(&tiny.to_string().replace(r"|\\p{N}|", r"|\\p{N}{1,3}|")).unwrap();
    assert_ne!(json, tiny);
    json["post_processor"] =
        json!({"type": "BertProcessing", "cls": ["<|im_start|>", 301], "sep": ["<|im_end|>", 302]});
    for token in json["added_tokens"].as_array_mut().unwrap() {
        token["lstrip"] = json!(true);
        token["rstrip"] = json!(true);
    }
    assert_pieces_give_the_whole(&json, &text);
}

#[test]
#[ignore = "needs the shared data"]
fn qwen3_gives_the_same_ids_in_pieces() {
    assert_pieces_give_the_whole(&qwen3_json(), &(awkward_text(300_000) + &vector_inputs().concat().repeat(50)));
}

fn vector_inputs() -> Vec<String> {
    let inputs = std::fs::read_to_string(shared("tokenizer_vectors/ggml-vocab-qwen2.gguf.inp")).unwrap();
    inputs.split_terminator("\n__ggml_vocab_test__\n").map(str::to_owned).collect()
}

#[test]
fn files_and_gguf_metadata_encode_as_transformers_does() -> Result<()> {
    let expected = json_fixture("text/encodings.json");
    for (pre, tokenizer) in [
        ("qwen2", from_folder(fixture("qwen3/tied"))?),
        ("qwen2", Tokenizer::from_gguf(&tiny_gguf("q4_k_m.gguf"))?),
        ("smollm", Tokenizer::from_gguf(&tiny_gguf("llama_q8_0.gguf"))?),
    ] {
        assert!(tokenizer.vocab_size() < 320, "padding is no token");
        for (text, ids) in expected[pre].as_object().unwrap() {
            assert_eq!(json!(tokenizer.encode(text)?), *ids, "{pre} {text:?}");
        }
    }
    Ok(())
}

#[test]
fn decoding_matches_the_tokenizers_crate_on_every_id() {
    let tokenizer = tiny_tokenizer();
    let ids: Vec<u32> = (0..320).chain([u32::MAX]).collect();
    assert_eq!(tokenizer.decode(&ids), tokenizer.shared.encoder.decode(&ids, true).unwrap());
    let text: String = ('\0'..='\u{17f}').collect();
    assert_eq!(tokenizer.decode(&tokenizer.encode(&text).unwrap()), text);
}

#[test]
fn a_stored_truncation_does_not_cut_prompts() -> Result<()> {
    let mut json = json_fixture("qwen3/tied/tokenizer.json");
    json["truncation"] = json!({"max_length": 2, "strategy": "LongestFirst", "stride": 0});
    assert_eq!(Tokenizer::from_json(&json)?.encode("12345")?.len(), 5);
    Ok(())
}

#[test]
fn other_and_damaged_tokenizers_are_refused() {
    let good = json_fixture("qwen3/tied/tokenizer.json");
    for (pointer, value, words) in [
        ("/decoder", json!({"type": "Metaspace"}), "Metaspace"),
        ("/model/merges/0", json!(["<|endoftext|>", "<|endoftext|>"]), "not in the vocabulary"),
        ("/model/vocab/!", json!(u32::MAX), "has ids of"),
        ("", json!([]), "byte-level BPE"),
    ] {
        let mut json = good.clone();
        *json.pointer_mut(pointer).unwrap() = value;
        assert_refused(Tokenizer::from_json(&json), words);
    }
    assert_refused(through_gguf(&good, "llama-bpe"), "llama-bpe");
}

#[test]
#[ignore = "needs the shared data"]
fn qwen3_passes_the_46_vectors() -> Result<()> {
    let json = qwen3_json();
    let inputs = vector_inputs();
    let outputs = std::fs::read_to_string(shared("tokenizer_vectors/ggml-vocab-qwen2.gguf.out")).unwrap();
    assert_eq!((inputs.len(), outputs.lines().count()), (46, 46));
    for tokenizer in [Tokenizer::from_json(&json)?, through_gguf(&json, "qwen2")?] {
        assert_eq!(tokenizer.vocab_size(), 151_936 - 267);
        for (text, line) in inputs.iter().zip(outputs.lines()) {
            let ids: Vec<u32> = line.split_whitespace().map(|id| id.parse().unwrap()).collect();
            assert_eq!(tokenizer.encode(text)?, ids, "{text:?}");
            assert_eq!(tokenizer.decode(&ids), *text);
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs the Hub and the shared data"]
fn smollm2_encodes_the_same_from_gguf_metadata() -> Result<()> {
    let json = source(SMOLLM2).json("tokenizer.json")?;
    let (published, rebuilt) = (Tokenizer::from_json(&json)?, through_gguf(&json, "smollm")?);
    for text in vector_inputs() {
        assert_eq!(rebuilt.encode(&text)?, published.encode(&text)?, "{text:?}");
    }
    Ok(())
}
