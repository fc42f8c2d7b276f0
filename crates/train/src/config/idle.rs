//! Keys that are set, and that other keys or the length of the run leave without effect.

use sconce_fit::settings::Timeline;

use super::{Config, DiscriminatorConfig, GanConfig, LpipsConfig};

impl Config {
    /// A sentence for each such key.
    pub(crate) fn idle_settings(&self, timeline: &Timeline) -> Vec<String> {
        let mut notes = Vec::new();
        notes.extend(self.train.idle_settings());
        notes.extend(self.optimizer.idle_settings("optimizer", timeline.steps, timeline));
        let too_late = |key: &str, start: u64| {
            let steps = timeline.steps;
            (start >= steps).then(|| format!("`{key}` is step {start}, which a run of {steps} steps never passes"))
        };

        if self.lpips.weight > 0.0 {
            notes.extend(too_late("lpips.start", timeline.steps_in(self.lpips.start)));
        } else if !self.validates_lpips() && self.lpips != LpipsConfig::default() {
            notes.push("`[lpips]` has no effect while `lpips.weight` is 0".into());
        }

        if self.fid.inception.is_some() && !self.validates_fid() {
            notes.push("`fid.inception` has no effect unless `fid.validate` is true or `train.monitor` is fid".into());
        }

        let discriminator = &self.discriminator;
        if self.gan.weight == 0.0 {
            if self.gan != GanConfig::default() || *discriminator != DiscriminatorConfig::default() {
                notes.push("`[gan]` and `[discriminator]` have no effect while `gan.weight` is 0".into());
            }
            return notes;
        }
        notes.extend(too_late("gan.start", timeline.steps_in(self.gan.start)));
        let start = timeline.steps_in(discriminator.start.unwrap_or(self.gan.start));
        if discriminator.start.is_some() {
            notes.extend(too_late("discriminator.start", start));
        }
        if start < timeline.steps {
            let updates = (timeline.steps - start).saturating_mul(discriminator.updates);
            notes.extend(discriminator.optimizer.idle_settings("discriminator.optimizer", updates, timeline));
        }
        if discriminator.cutout > 0.0 && discriminator.augment == 0.0 {
            notes.push("`discriminator.cutout` has no effect while `discriminator.augment` is 0".into());
        }
        notes
    }
}
