//! A data set's latents, written as shards. Ranks take whole shards in turn, and each writes its own.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::Path;

use sconce_models::vision::{Noise, Task};
use sconce_runtime::stream::BatchPlan;
use sconce_runtime::supervised::{Message, send};
use sconce_runtime::{Error, Result};
use serde::Serialize;

use super::shard::Round;
use super::{Evaluator, none_readable};
use crate::Ranks;
use crate::data::{Classes, Dataset, Image, Skipped};
use crate::latents::{Contents, Encoding, LatentFolder, Row, Rows};

/// A shard is held in memory until it is written, and is what an interruption loses.
const SHARD_BYTES: usize = 256 << 20;
const SHARD_IMAGES: usize = 1000;
/// The most that a shard of a size that was asked for may take.
const MAX_SHARD_BYTES: usize = 8 << 30;

/// How [`Evaluator::encode`] writes.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EncodeOptions {
    /// Whether the mirrored images are encoded too.
    pub flip: bool,
    /// Whether the shards that are there already are kept.
    pub resume: bool,
    /// The images in a shard. The default is 1,000, or as many as take 256 MiB.
    pub shard_size: Option<NonZeroUsize>,
}

/// What a folder of latents holds.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Encoded {
    /// Images encoded.
    pub images: usize,
    /// Images that could not be read.
    pub skipped: Vec<Skipped>,
    /// The channels, the height and the width of one latent.
    pub shape: [usize; 3],
    /// Shards in all.
    pub shards: usize,
    /// How many of them an earlier job had written.
    pub resumed_shards: usize,
    /// The number of classes, if the images have any.
    pub classes: Option<usize>,
    /// Whether latent statistics were applied.
    pub standardised: bool,
}

impl Evaluator<'_> {
    /// Writes the [latents](crate::latents) of `dataset` to the folder `out`, which all ranks must share.
    pub fn encode(&self, dataset: &Dataset, out: &Path, options: &EncodeOptions) -> Result<Encoded> {
        self.ranks.together(|| self.encode_shards(dataset, out, options))
    }

    pub(super) fn is_standardised(&self) -> bool {
        matches!(self.model.architecture().task, Task::Rae { latent_epsilon: Some(_), .. })
    }

    fn is_masked(&self) -> bool {
        self.model.architecture().visible_patches() < self.model.architecture().patches()
    }

    fn encode_shards(&self, dataset: &Dataset, out: &Path, options: &EncodeOptions) -> Result<Encoded> {
        if self.keep_aspect {
            return Err(Error::input("the latents of a shard have one shape, so they cannot keep each image's aspect"));
        }
        let mut plan = self.plan(dataset)?;
        let dataset = &dataset.read_as(self.model.architecture().pixel_format())?;
        let classes = Classes::of(&[dataset])?;
        let encoding = self.ranks.is_first().then(|| self.encoding(dataset, classes.as_ref(), options)).transpose()?;
        let folder = encoding.as_ref().map(|encoding| LatentFolder::open(out, encoding, options.resume)).transpose()?;
        let job = self.ranks.first(encoding.zip(folder.as_ref().map(LatentFolder::missing)))?;
        let (encoding, missing) = job.ok_or_else(|| Error::failed("rank 0 planned no shards"))?;

        let mut done = dataset.len() - missing.iter().map(|shard| encoding.images_of(*shard).len()).sum::<usize>();
        for turn in missing.chunks(self.ranks.size()) {
            if let Some(&shard) = turn.get(self.ranks.rank()) {
                let report = |here: usize| (self.on_progress)(dataset.len().min(done + here * turn.len()));
                let (rows, mut contents, indices) =
                    self.encode_images(dataset, encoding.images_of(shard), options.flip, &mut plan, report)?;
                let row = |index: usize| Row {
                    name: dataset.name(index),
                    label: classes.as_ref().map(|classes| classes.labels[index]),
                };
                contents.rows = indices.into_iter().map(row).collect();
                rows.write(&out.join(encoding.shard_name(shard)), encoding.shape, &contents, classes.is_some())?;
                send(&Message::Progress);
            }
            self.ranks.barrier()?;
            done += turn.iter().map(|shard| encoding.images_of(*shard).len()).sum::<usize>();
        }
        let unreadable = self.ranks.first(folder.map(LatentFolder::finish).transpose()?)?;
        let mut skipped = Vec::new();
        self.note_skipped(unreadable.unwrap_or_default(), &mut skipped);
        let images = dataset.len() - skipped.len();
        if images == 0 {
            return Err(none_readable(&skipped));
        }
        self.warn_if_many(&skipped, images);
        Ok(Encoded {
            images,
            skipped,
            shape: encoding.shape,
            shards: encoding.shards(),
            resumed_shards: encoding.shards() - missing.len(),
            classes: classes.map(|classes| classes.names.len()),
            standardised: self.is_standardised(),
        })
    }

    fn encoding(&self, dataset: &Dataset, classes: Option<&Classes>, options: &EncodeOptions) -> Result<Encoding> {
        let architecture = self.model.architecture();
        let [height, width] = architecture.grid();
        let shape = [architecture.encoder.stack.width, height, width];
        let bytes = 4 * shape.iter().product::<usize>() * (1 + usize::from(options.flip));
        let usual = NonZeroUsize::new(SHARD_IMAGES.min(SHARD_BYTES / bytes)).unwrap_or(NonZeroUsize::MIN);
        let shard_size = options.shard_size.unwrap_or(usual);
        if shard_size.get().min(dataset.len()) > MAX_SHARD_BYTES / bytes {
            return Err(Error::input(format!("a shard of {shard_size} images would take more than 8 GiB of memory")));
        }
        let mut model = crc32fast::Hasher::new();
        model.update(serde_json::json!((architecture, self.is_masked().then_some(self.seed))).to_string().as_bytes());
        for (_, values) in self.model.weights().all_on_host()? {
            model.update(&safetensors::View::data(&values));
        }
        Ok(Encoding {
            images: dataset.len(),
            shard_size,
            shape,
            flip: options.flip,
            classes: classes.map(|classes| classes.names.clone()),
            data: dataset.content_fingerprint(),
            model: format!("{:08x}", model.finalize()),
        })
    }

    /// The latents of the images at `indices`, what could not be read, and the indices of the others.
    fn encode_images(
        &self,
        dataset: &Dataset,
        indices: Range<usize>,
        flip: bool,
        plan: &mut BatchPlan,
        report: impl Fn(usize) -> Result<()>,
    ) -> Result<(Rows, Contents, Vec<usize>)> {
        let (alone, patches) = (Ranks::default(), self.model.architecture().patches());
        let len = indices.len() * patches * self.model.architecture().encoder.stack.width;
        let mut rows = Rows {
            latents: Vec::with_capacity(len),
            flipped: flip.then(|| Vec::with_capacity(len)),
            masks: self.is_masked().then(Vec::new),
        };
        let mut contents = Contents { standardised: self.is_standardised(), ..Contents::default() };
        let mut read = Vec::new();
        let encode = |_: &[&(usize, Image)], pixels: &[u8], noise: &[Noise]| self.latent_grids(pixels, noise);
        for round in self.rounds(dataset, indices, &alone, plan)? {
            let Round { mut images, unreadable, done } = round?;
            rows.latents.extend(self.in_batches(&images, plan, &alone, encode)?.concat());
            if let Some(flipped) = &mut rows.flipped {
                images.iter_mut().for_each(|(_, image)| image.mirror());
                flipped.extend(self.in_batches(&images, plan, &alone, encode)?.concat());
            }
            for (index, _) in images {
                if let Some(masks) = &mut rows.masks {
                    let mut hidden = vec![1; patches];
                    self.model.encoded_patches(&self.noise(index))?.into_iter().for_each(|patch| hidden[patch] = 0);
                    masks.extend(hidden);
                }
                read.push(index);
            }
            contents.skipped.extend(unreadable);
            report(done)?;
        }
        Ok((rows, contents, read))
    }

    /// The latents of a batch as `[batch, channels, patches]`, with zeros where a patch is hidden.
    fn latent_grids(&self, pixels: &[u8], noise: &[Noise]) -> Result<Vec<f32>> {
        let (site, patches) = (self.model.weights().site().clone(), self.model.architecture().patches());
        let by_channel = site.download(&site.duplicate(&self.model.encode(pixels, noise)?.t()?)?)?;
        if !self.is_masked() {
            return Ok(by_channel);
        }
        let mut grids = Vec::new();
        for (image, noise) in by_channel.chunks(by_channel.len() / noise.len()).zip(noise) {
            let visible = self.model.encoded_patches(noise)?;
            for channel in image.chunks(visible.len()) {
                let mut grid = vec![0.0; patches];
                visible.iter().zip(channel).for_each(|(patch, value)| grid[*patch] = *value);
                grids.extend(grid);
            }
        }
        Ok(grids)
    }
}
