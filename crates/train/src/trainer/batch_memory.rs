//! The memory that a step holds for all of its images, however small its micro-batches are.

use candle_core::Device;
use sconce_models::vision::Autoencoder;
use sconce_runtime::stream::Limits;
use sconce_runtime::{Error, Result};

use crate::Ranks;
use crate::config::Config;

/// The masks and index lists of one patch.
const BYTES_PER_PATCH: u64 = 48;

/// What is left for micro-batches. A batch that itself takes over half of the free memory is refused.
pub(super) fn limits_beside_batch(model: &Autoencoder, config: &Config, ranks: &Ranks) -> Result<Limits> {
    let pixels = (model.architecture().size().area() * model.architecture().pixel_format().bytes()) as u64;
    // The batch in use, and the one that is being decoded.
    let on_host = 2 * pixels;
    let patches = model.architecture().patches() as u64;
    let features = patches * model.architecture().encoder.stack.width as u64;
    // The adaptive weight needs two f32 gradients of every picture before any is taken backward. The features are
    // there twice while their parts are joined.
    let adversarial = if config.gan.weight > 0.0 { 2 * 4 * (pixels + features) } else { 0 };
    let mut on_device = pixels + adversarial + BYTES_PER_PATCH * patches;

    let batch = config.train.batch;
    let share = batch.div_ceil(ranks.size()) as u64;
    let require_room = |limits: &Limits, per_image: u64, memory: &str| {
        let fitting = limits.free_bytes() / 2 / per_image;
        if share <= fitting.max(1) {
            return Ok(());
        }
        let [needed, free] = [share * per_image, limits.free_bytes()].map(|bytes| bytes as f64 / f64::from(1 << 30));
        Err(Error::input(format!(
            "`train.batch` is {batch}, and the images of one step would take {needed:.1} GiB of the {free:.1} GiB of \
             {memory} that is free, whatever the micro-batch. Lower it to {} or less",
            fitting.max(1) * ranks.size() as u64
        )))
    };
    let limits = ranks.limits(model.runtime())?;
    if model.runtime().device().is_cpu() {
        on_device += on_host;
        require_room(&limits, on_device, "memory")?;
    } else {
        require_room(&ranks.limits_on(&Device::Cpu)?, on_host, "memory")?;
        require_room(&limits, on_device, "GPU memory")?;
    }
    let left = limits.free_bytes().saturating_sub(share * on_device);
    Ok(limits.max_free_bytes(left))
}
