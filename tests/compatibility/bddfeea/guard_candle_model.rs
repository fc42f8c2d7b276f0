//! Guards a stock candle-transformers model, and compares it with the same model in f32 on the CPU.
//!
//! ```text
//! cargo run --release --example guard_candle_model
//! ```

use candle_core::{DType, Device, Tensor};
use candle_nn::{VarBuilder, VarMap};
use candle_transformers::models::qwen3::{Config, ModelForCausalLM};
use sconce::runtime::Precision;
use sconce::runtime::protect::Protected;
use sconce::{Error, Result, Runtime};

fn main() -> Result<()> {
    if sconce::runtime::serve_probes() {
        return Ok(());
    }
    let config: Config = serde_json::from_value(serde_json::json!({
        "vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4,
        "num_key_value_heads": 2, "head_dim": 64, "attention_bias": false, "max_position_embeddings": 64,
        "max_window_layers": 2, "tie_word_embeddings": false, "rope_theta": 1e6, "rms_norm_eps": 1e-6,
        "use_sliding_window": false, "hidden_act": "silu",
    }))
    .map_err(Error::input)?;
    // Random weights stand in for a checkpoint. The norms' would start at zero.
    let variables = VarMap::new();
    let weights = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
    ModelForCausalLM::new(&config, weights.clone())?;
    variables
        .all_vars()
        .iter()
        .filter(|variable| variable.rank() == 1)
        .try_for_each(|gain| gain.set(&gain.ones_like()?))?;
    let tokens = Tensor::new(&[[3u32, 141, 59, 265, 358, 97, 93, 238]], &Device::Cpu)?;
    let expected = ModelForCausalLM::new(&config, weights.clone())?.forward(&tokens, 0)?;

    let runtime = Runtime::options()
        .precision(Precision::F16)
        .probe_in_child(true)
        .on_notice(|notice| eprintln!("{notice}"))
        .open()?;
    let model = Protected::new(&runtime, "qwen3", weights, move |weights| ModelForCausalLM::new(&config, weights))?;
    let logits = model.call(&tokens, |model, tokens| model.forward(tokens, 0))?;

    let error = ((logits - &expected)?.sqr()?.sum_all()? / expected.sqr()?.sum_all()?)?.sqrt()?.to_scalar::<f32>()?;
    let report = runtime.report();
    println!(
        "on {}, with {} fallbacks, the logits are within {error:.1e} of f32's",
        report.device,
        report.fallbacks.len()
    );
    if error < 0.02 { Ok(()) } else { Err(Error::failed("the guarded model is wrong")) }
}
