//! Opens a PyTorch checkpoint that was saved on `cuda:1`, on whatever this machine has.
//!
//! ```text
//! cargo run --release --example open_checkpoint -- tests/fixtures/weights/readable/zip2.pt model
//! ```

use candle_core::DType;
use sconce::runtime::weights::WeightFile;
use sconce::{Error, Result, Runtime};

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let path = arguments.next().ok_or_else(|| Error::input("usage: open_checkpoint FILE [PREFIX]"))?;
    let file = WeightFile::open(path)?.under(&arguments.next().unwrap_or_default())?;

    let mut options = Runtime::options().on_notice(|notice| eprintln!("note: {notice}"));
    if let Some(device) = file.saved_on() {
        options = options.saved_on(device);
    }
    // Any candle model can be built from this.
    let weights = file.var_builder(DType::F32, options.open()?.device());
    for tensor in file.tensors() {
        println!("{}: {:?}", tensor.name, weights.get_unchecked(&tensor.name)?);
    }
    Ok(())
}
