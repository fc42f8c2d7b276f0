//! Trains an ordinary candle model whose linear layers are guarded, while a faulty kernel comes on in the middle.
//!
//! ```text
//! cargo run --release --example guarded_linear
//! ```

use candle_core::{DType, Module, Tensor};
use candle_nn::{AdamW, Optimizer, VarBuilder, VarMap, loss::mse};
use sconce::runtime::{Precision, protect::Linear};
use sconce::{Error, Result, Runtime};

fn main() -> Result<()> {
    let runtime = Runtime::options()
        .precision(Precision::Bf16)
        .inject_fault("dtype=bf16,kind=wrong,site=up,after=300".parse()?)
        .on_notice(|notice| eprintln!("note: {notice}"))
        .open()?;
    let variables = VarMap::new();
    let weights = VarBuilder::from_varmap(&variables, DType::F32, runtime.device());
    let up = Linear::load(&runtime, 1, 64, weights.pp("up"))?;
    let down = Linear::load(&runtime, 64, 1, weights.pp("down"))?;

    let x = Tensor::arange(-64f32, 64.0, runtime.device())?.affine(1.0 / 20.0, 0.0)?.unsqueeze(1)?;
    let error = || mse(&down.forward(&up.forward(&x)?.tanh()?)?, &x.sin()?);
    let mut optimizer = AdamW::new_lr(variables.all_vars(), 0.01)?;
    for _ in 0..300 {
        optimizer.backward_step(&error()?)?;
    }

    let error = error()?.to_scalar::<f32>()?;
    println!("learned a sine to a squared error of {error:.1e}, with {:?} in f32", runtime.report().pinned);
    if error < 0.05 { Ok(()) } else { Err(Error::failed("the model did not learn")) }
}
