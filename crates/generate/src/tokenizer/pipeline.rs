//! The steps around the vocabulary, for files that only name them.

use serde_json::{Value, json};

const QWEN2_SPLIT: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// How text is normalised and cut into words.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pipeline {
    Gpt2,
    Qwen2,
    SmolLm,
}

impl Pipeline {
    /// A `tokenizer.json` without its vocabulary, merges and added tokens.
    pub fn json(self, add_prefix_space: bool) -> Value {
        let mut steps = match self {
            Self::Gpt2 => Vec::new(),
            Self::Qwen2 => {
                vec![
                    json!({"type": "Split", "pattern": {"Regex": QWEN2_SPLIT}, "behavior": "Isolated", "invert": false}),
                ]
            }
            Self::SmolLm => vec![json!({"type": "Digits", "individual_digits": true})],
        };
        let bytes = json!({
            "type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": false,
            "use_regex": self != Self::Qwen2,
        });
        steps.push(bytes.clone());
        json!({
            "normalizer": if self == Self::Qwen2 { json!({"type": "NFC"}) } else { Value::Null },
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "decoder": bytes,
            "model": {"type": "BPE"},
        })
    }
}
