//! Streams images through a decoder, and sees each result as it comes. Memory does not grow with the data.
//!
//! ```text
//! cargo run --release --example stream_evaluation -- facebook/vit-mae-base assets/photos
//! ```

use sconce::models::source::Hub;
use sconce::train::{Evaluator, checkpoint::open_model, data::Dataset};
use sconce::{Error, Result, Runtime};

fn main() -> Result<()> {
    let [_, model, images] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err(Error::input("usage: stream_evaluation MODEL IMAGES"));
    };
    let runtime = Runtime::options().on_notice(|notice| eprintln!("note: {notice}")).open()?;
    let (images, model) = (Dataset::open(images)?, open_model(model, &Hub::from_env())?.load(&runtime)?);
    let result = Evaluator::new(&model).for_each(&images, |image| {
        println!("{:6.2} dB  {}", image.scores.psnr, images.name(image.index));
        Ok(()) // An error here stops the evaluation.
    })?;
    println!("{:6.2} dB  over {} images, in batches of {}", result.psnr, result.images, result.batch);
    Ok(())
}
