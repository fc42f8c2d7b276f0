//! Trains a small decoder on a frozen encoder, with a loss written in ordinary candle.
//!
//! ```text
//! cargo run --release --example custom_loss -- facebook/dinov2-small assets/photos runs/charbonnier
//! ```

use sconce::train::config::Config;
use sconce::train::{LossInput, Progress, Run};
use sconce::{Error, Result};

const CONFIG: &str = "
model = { kind = 'rae', image_size = 64, decoder = { width = 128, layers = 2, heads = 4 } }
train = { steps = 60, batch = 4, validate_every = 20 }
optimizer.lr = 1e-3
";

/// L1, with its corner rounded.
fn charbonnier(images: &LossInput) -> candle_core::Result<candle_core::Tensor> {
    ((&images.reconstruction - &images.original)?.sqr()? + 1e-6)?.sqrt()?.mean_all()
}

fn main() -> Result<()> {
    let [_, encoder, images, out] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err(Error::input("usage: custom_loss ENCODER IMAGES OUT"));
    };
    let mut config = Config::from_toml(CONFIG)?;
    (config.model.encoder.from, config.data.train) = (Some(encoder.into()), Some(images.into()));
    let run = Run::new(config, out).loss(charbonnier).on_progress(|progress| {
        if let Progress::Validated { validation, .. } = progress {
            println!("step {}: PSNR {:.2} dB", validation.step, validation.psnr);
        }
    });
    println!("the last loss was {:.4}", run.train()?.loss);
    Ok(())
}
