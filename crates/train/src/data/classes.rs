//! The class of each image: the number that its table or archive states, or else the folder that it is in.

use std::collections::BTreeSet;

use sconce_runtime::Result;

use super::Dataset;
use super::splits::role_in;

/// Stated labels count from 0, so a larger one is no class.
const MAX_CLASSES: i64 = 1 << 20;

/// Classes, numbered as torchvision's `ImageFolder` does: in the order of their names.
#[derive(Debug, PartialEq)]
pub(crate) struct Classes {
    pub names: Vec<String>,
    /// The class of each image, one set after another.
    pub labels: Vec<usize>,
}

impl Classes {
    /// `None` unless every image of `sets` has a class.
    pub fn of(sets: &[&Dataset]) -> Result<Option<Self>> {
        let stated: Option<Vec<Vec<i64>>> = sets.iter().map(|set| set.stated_labels()).collect::<Result<_>>()?;
        if let Some(stated) = stated {
            return Ok(Self::of_numbers(&stated.concat()));
        }
        let path = |set: &Dataset, index: usize| set.member(index).map_or_else(|| set.name(index), str::to_owned);
        let paths = sets.iter().flat_map(|set| (0..set.len()).map(|index| path(set, index)));
        Ok(Self::of_paths(&paths.collect::<Vec<_>>()))
    }

    /// Hugging Face's test splits have -1 throughout.
    fn of_numbers(numbers: &[i64]) -> Option<Self> {
        let label = |number: &i64| (0..MAX_CLASSES).contains(number).then_some(*number as usize);
        let labels: Vec<usize> = numbers.iter().map(label).collect::<Option<_>>()?;
        Some(Self { names: (0..=*labels.iter().max()?).map(|label| label.to_string()).collect(), labels })
    }

    /// The class is the first folder that tells images apart, and is no split.
    fn of_paths(paths: &[String]) -> Option<Self> {
        let mut paths: Vec<&str> = paths.iter().map(String::as_str).collect();
        loop {
            let (folders, rests): (Vec<&str>, Vec<&str>) =
                paths.iter().map(|path| path.split_once('/')).collect::<Option<_>>()?;
            let names: Vec<&str> = BTreeSet::from_iter(folders.iter().copied()).into_iter().collect();
            if names.is_empty() {
                return None;
            }
            if names.len() > 1 && names.iter().any(|name| role_in(name).is_none()) {
                let labels = folders.iter().map(|folder| names.partition_point(|name| name < folder)).collect();
                // ImageNet has an archive for each class.
                return Some(Self {
                    names: names.iter().map(|name| name.trim_end_matches(".tar").into()).collect(),
                    labels,
                });
            }
            paths = rests;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(paths: &str) -> Option<(String, Vec<usize>)> {
        let classes = Classes::of_paths(&paths.split(' ').map(String::from).collect::<Vec<_>>())?;
        Some((classes.names.join(" "), classes.labels))
    }

    #[test]
    fn the_class_is_the_first_folder_that_is_neither_shared_nor_a_split() {
        assert_eq!(of("rose/1.jpg daisy/images/2.jpg"), Some(("daisy rose".into(), vec![1, 0])));
        assert_eq!(of("set/train/b/1.jpg set/val/a/2.jpg set/val/b/3.jpg"), Some(("a b".into(), vec![1, 0, 1])));
        assert_eq!(of("train/1.jpg tram/2.jpg"), Some(("train tram".into(), vec![0, 1])));
        for paths in ["1.jpg a/2.jpg b/3.jpg", "a/1.jpg a/2.jpg", "train/1.jpg val/2.jpg"] {
            assert_eq!(of(paths), None, "{paths}");
        }
        assert_eq!(Classes::of_numbers(&[-1, -1]), None);
    }
}
