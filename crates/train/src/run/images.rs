//! A run's training and validation images.

use std::collections::HashSet;
use std::path::Path;

use sconce_models::vision::{Architecture, PixelFormat, Task};
use sconce_runtime::{Error, Result, Rng};

use crate::config::DataConfig;
use crate::data::{ALL_SPLITS, Catalog, Dataset, Part, Role, Transform, describe_splits};
use crate::evaluate::evaluation_transform;

/// With no validation set, progress is shown on this many training images.
const STAND_INS: usize = 8;

pub(crate) struct Images {
    pub(crate) train: Dataset,
    pub(crate) val: Dataset,
    /// Whether `val` is only some of `train`.
    pub(crate) val_is_seen: bool,
    /// Sentences that say what was taken for what, and what was passed over.
    pub(crate) notes: Vec<String>,
}

/// `count` indices spread evenly over `len`, so that a sorted folder shows more than its first class.
pub(super) fn spread(len: usize, count: usize) -> Vec<usize> {
    (0..count.min(len)).map(|index| index * len / count.min(len)).collect()
}

impl Images {
    pub(crate) fn open(config: &DataConfig, fallback: Option<Dataset>) -> Result<Self> {
        let mut notes = Vec::new();
        let (mut train, mut val) = match (&config.train, &config.split) {
            (Some(path), _) => open_splits(path, config, &mut notes)?,
            (None, Some(split)) if split != ALL_SPLITS => {
                return Err(Error::input(format!("the split `{split}` is named, and no data that has it"))
                    .advise("Give `--data`, or set `data.train`"));
            }
            (None, _) => {
                (fallback.ok_or_else(|| Error::input("there are no training images: set `data.train`"))?, None)
            }
        };
        if let Some(path) = &config.val {
            let catalog = Catalog::open(path)?;
            let parts = validation_parts(&catalog);
            if parts.is_empty() || !catalog.splits.divide() {
                val = Some(catalog.everything()?);
                train = keep_apart(train, path, config, &mut notes);
            } else {
                notes.push(format!("validating on {} of {}", describe_splits(&parts), path.display()));
                val = Some(catalog.images(&parts)?);
            }
        }
        for note in train.notes().iter().chain(val.iter().flat_map(Dataset::notes)) {
            if !notes.contains(note) {
                notes.push(note.clone());
            }
        }
        Self::with_holdout(train, val, config.holdout, notes)
    }

    pub(super) fn read_as(self, format: PixelFormat) -> Result<Self> {
        Ok(Self { train: self.train.read_as(format)?, val: self.val.read_as(format)?, ..self })
    }

    /// The images of a run that release 0.1.0 began, if its checkpoint's `fingerprint` shows that it took others.
    ///
    /// That release knew only `train/` beside `val/`, and fewer kinds of file.
    pub(super) fn kept_as_begun(self, config: &DataConfig, fingerprint: &str) -> Self {
        let is_chosen = config.split.as_ref().is_some_and(|split| split != ALL_SPLITS);
        if is_chosen || self.train.fingerprint() == fingerprint {
            return self;
        }
        match Self::of_first_release(config) {
            Ok(Some(earlier)) if earlier.train.fingerprint() == fingerprint => earlier,
            _ => self,
        }
    }

    fn of_first_release(config: &DataConfig) -> Result<Option<Self>> {
        let Some(root) = &config.train else { return Ok(None) };
        let mut train = root.clone();
        let mut val = config.val.clone();
        if root.join("train").is_dir() && root.join("val").is_dir() {
            train = root.join("train");
            val = val.or(Some(root.join("val")));
        }
        let note = format!(
            "this run began on all of {}, with any held-out split there and without some kinds of file, and it goes on \
             with the same images. `--split NAME` changes them",
            train.display()
        );
        let open = |path: &Path| Dataset::open(path).map(|images| images.of_first_release());
        let val = val.as_deref().map(open).transpose()?;
        Self::with_holdout(open(&train)?, val, config.holdout, vec![note]).map(Some)
    }

    fn with_holdout(train: Dataset, val: Option<Dataset>, holdout: usize, notes: Vec<String>) -> Result<Self> {
        match (val, holdout) {
            (Some(_), 1..) => Err(Error::input("`data.holdout` cannot be used with a validation set")),
            (Some(val), 0) => Ok(Self { train, val, val_is_seen: false, notes }),
            (None, 0) => {
                Ok(Self { val: train.subset(spread(train.len(), STAND_INS)), train, val_is_seen: true, notes })
            }
            (None, holdout) if holdout >= train.len() => {
                Err(Error::input(format!("`data.holdout` is {holdout}, and there are only {} images", train.len())))
            }
            (None, holdout) => {
                // Not from the run's seed, so that runs with different seeds are compared on the same images.
                let mut order: Vec<usize> = (0..train.len()).collect();
                Rng::new(0).named("holdout").shuffle(&mut order);
                let (val, rest) = order.split_at_mut(holdout);
                let [val, train] = [val, rest].map(|indices| {
                    indices.sort_unstable();
                    train.subset(indices.to_vec())
                });
                Ok(Self { train, val, val_is_seen: false, notes })
            }
        }
    }
}

/// The training images at `path`, and its validation images unless `config` has others.
fn open_splits(path: &Path, config: &DataConfig, notes: &mut Vec<String>) -> Result<(Dataset, Option<Dataset>)> {
    let catalog = Catalog::open(path)?;
    let splits = &catalog.splits;
    let training = match config.split.as_deref() {
        Some(ALL_SPLITS) => None,
        Some(name) => Some(catalog.named(name)?),
        None => training_parts(&catalog, path)?,
    };
    notes.extend(catalog.describe_split_lists());
    let Some(training) = training else {
        if splits.divide() || splits.hold_out() {
            let all = describe_splits(&splits.select(|_| true));
            notes.push(format!("training on all of {}: {all}. `--split NAME` takes one split", path.display()));
        }
        notes.extend(splits.describe_lookalikes(&splits.select(|_| true)));
        return Ok((catalog.everything()?, None));
    };
    notes.push(format!("training on {} of {}", describe_splits(&training), path.display()));
    notes.extend(splits.describe_lookalikes(&training));

    let trained: HashSet<_> = training.iter().map(|part| &part.place).collect();
    let mut validation = validation_parts(&catalog);
    validation.retain(|part| config.val.is_none() && config.holdout == 0 && !trained.contains(&part.place));
    let validated: HashSet<_> = validation.iter().map(|part| &part.place).collect();
    let mut val = None;
    if !validation.is_empty() {
        notes.push(format!("validating on {}", describe_splits(&validation)));
        val = Some(catalog.images(&validation)?);
    }
    let unused = splits.select(|part| !trained.contains(&part.place) && !validated.contains(&part.place));
    if !unused.is_empty() {
        notes.push(format!("not training on {}", describe_splits(&unused)));
    }
    Ok((catalog.images(&training)?, val))
}

/// What to train on when no split is named. `None` is everything.
fn training_parts<'a>(catalog: &'a Catalog, path: &Path) -> Result<Option<Vec<&'a Part>>> {
    let splits = &catalog.splits;
    let training = splits.named("train");
    let others = splits.select(|part| part.role.is_none());
    let ask = |cause: String| Error::input(cause).advise(format!("Give `--split NAME`, or `--split {ALL_SPLITS}`"));
    if !splits.divide() {
        return Ok(None);
    }
    if !splits.hold_out() {
        // With nothing held out beside it, `train` is a class.
        let is_split = !training.is_empty() && training.iter().all(|part| catalog.is_table(part));
        return Ok(is_split.then_some(training));
    }
    if training.is_empty() {
        if others.is_empty() {
            return Err(ask(format!("{} has only held-out splits: {}", path.display(), splits.names().join(", "))));
        }
        return Ok(Some(others));
    }
    let with_roles = splits.select(|part| part.role.is_some());
    let is_plain = ["train/", "val/"].iter().all(|place| with_roles.iter().any(|part| part.place == *place));
    let are_loose = catalog.single_images(&training) > 0;
    if !is_plain && are_loose && catalog.single_images(&others) >= catalog.single_images(&with_roles) {
        return Err(ask(format!(
            "in {}, {} could be splits or classes, as at least half of the images are in {}",
            path.display(),
            describe_splits(&with_roles),
            describe_splits(&others)
        )));
    }
    Ok(Some(training))
}

/// The validation split, or without one the test split.
fn validation_parts(catalog: &Catalog) -> Vec<&Part> {
    let validation = catalog.splits.named("val");
    if validation.is_empty() { catalog.splits.select(|part| part.role == Some(Role::Test)) } else { validation }
}

/// Takes the images under `val` out of `train`, where they are if the one folder is inside the other.
fn keep_apart(train: Dataset, val: &Path, config: &DataConfig, notes: &mut Vec<String>) -> Dataset {
    let outside = train.outside(val);
    let shared = train.len() - outside.len();
    if shared == 0 {
        return train;
    }
    if outside.is_empty() || config.split.as_deref() == Some(ALL_SPLITS) {
        notes.push(format!("{shared} training images are also validated on, as they are in {}", val.display()));
        return train;
    }
    notes.push(format!("not training on the {shared} images in {}, which is `data.val`", val.display()));
    outside
}

/// How a model's own paper prepares an image for training.
pub(super) fn training_transform(architecture: &Architecture, augment: bool) -> Result<Transform> {
    let size = architecture.image_size();
    match architecture.task {
        _ if !augment => evaluation_transform(architecture),
        Task::Mae { .. } => Ok(Transform::RandomResizedCrop { size, min_scale: 0.2, flip: true }),
        _ => Ok(Transform::RaeRandomCrop { size }),
    }
}
