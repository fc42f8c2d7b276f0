//! The names of a model's files, which `llama-gguf-split` ends in `-00001-of-00003.gguf` and so on.

/// One of the names of a split model.
pub(crate) struct PartName<'a> {
    /// What all its parts begin with.
    pub stem: &'a str,
    /// From 1.
    pub number: usize,
    pub count: usize,
}

impl<'a> PartName<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let five_digits = |text: &str| text.parse().ok().filter(|_| text.len() == 5);
        let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        let part = Self { stem, number: five_digits(number)?, count: five_digits(count)? };
        (1..=part.count).contains(&part.number).then_some(part)
    }

    /// Those of all parts, in order.
    pub fn all(&self) -> impl Iterator<Item = String> {
        (1..=self.count).map(|number| format!("{}-{number:05}-of-{:05}.gguf", self.stem, self.count))
    }
}
