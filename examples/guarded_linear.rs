//! Trains a model of guarded layers in a loop of its own, while a faulty kernel comes on in the middle.
//!
//! ```text
//! cargo run --release --example guarded_linear
//! ```

use candle_core::{Module, Tensor};
use candle_nn::{AdamW, Optimizer, loss::mse};
use sconce::runtime::Precision;
use sconce::{Error, Result, Runtime, nn};

fn main() -> Result<()> {
    let runtime = Runtime::options()
        .precision(Precision::Bf16)
        .inject_fault("dtype=bf16,kind=wrong,site=up,after=300".parse()?)
        .on_notice(|notice| eprintln!("note: {notice}"))
        .open()?;
    let variables = nn::Variables::new(&runtime, 0);
    let up = nn::linear(1, 64, variables.builder().pp("up"))?;
    let down = nn::linear(64, 1, variables.builder().pp("down"))?;

    let x = Tensor::arange(-64f32, 64.0, runtime.device())?.affine(1.0 / 20.0, 0.0)?.unsqueeze(1)?;
    let error = || mse(&down.forward(&up.forward(&x)?.tanh()?)?, &x.sin()?);
    let mut optimizer = AdamW::new_lr(variables.var_map().all_vars(), 0.01)?;
    for _ in 0..300 {
        // The guard may run its closure again, so the update comes after it.
        let (_, gradients) = runtime.guard().backward(&variables, error)?;
        optimizer.step(&gradients)?;
    }

    let error = error()?.to_scalar::<f32>()?;
    println!("learned a sine to a squared error of {error:.1e}, with {:?} in f32", runtime.report().pinned);
    if error < 0.05 { Ok(()) } else { Err(Error::failed("the model did not learn")) }
}
