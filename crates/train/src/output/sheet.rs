//! Many pictures laid out as one.

use sconce_runtime::{Error, Result};

use crate::data::Image;

const BACKGROUND: u8 = 245;
/// Between the pictures of a group.
const GAP: usize = 2;
/// Between groups, and around the sheet.
const GUTTER: usize = 14;
/// The width over the height that the layout aims for.
const ASPECT: f64 = 1.6;

/// A contact sheet. Each entry of `rows` is a group shown side by side, such as an original and its reconstruction.
///
/// Groups go left to right and then down, in as many columns as make the sheet about as wide as a screen.
pub fn sheet(rows: &[Vec<Image>]) -> Result<Image> {
    let tallest = rows.iter().flatten().map(Image::height).max();
    let cell_height = tallest.ok_or_else(|| Error::input("a sheet needs at least one image"))? + GUTTER;
    let group_width = |group: &Vec<Image>| group.iter().map(|image| image.width() + GAP).sum::<usize>();
    let cell_width = rows.iter().map(group_width).fold(GAP, usize::max) - GAP + GUTTER;

    let size = |columns: usize| (GUTTER + columns * cell_width, GUTTER + rows.len().div_ceil(columns) * cell_height);
    let awkwardness = |columns: usize| {
        let (width, height) = size(columns);
        let empty_share = 1.0 - rows.len() as f64 / rows.len().next_multiple_of(columns) as f64;
        (width as f64 / height as f64 / ASPECT).ln().abs() + 4.0 * empty_share
    };
    let columns = (1..=rows.len()).min_by(|&a, &b| awkwardness(a).total_cmp(&awkwardness(b))).unwrap_or(1);
    let (width, height) = size(columns);
    Image::check_size(width, height).map_err(|error| error.within("the sheet").advise("Show fewer images"))?;

    let mut pixels = vec![BACKGROUND; width * height * 3];
    for (place, group) in rows.iter().enumerate() {
        let (mut left, top) = (GUTTER + place % columns * cell_width, GUTTER + place / columns * cell_height);
        for image in group {
            for (line, row) in pixels.chunks_exact_mut(width * 3).skip(top).zip(image.to_rgb().rows()) {
                line[left * 3..][..row.len()].copy_from_slice(row);
            }
            left += image.width() + GAP;
        }
    }
    Image::new(width, height, pixels)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::testing::input_error;

    fn flat(width: usize, height: usize, level: u8) -> Image {
        Image::new(width, height, vec![level; width * height * 3]).unwrap()
    }

    #[test]
    fn every_picture_is_shown_whole_and_in_reading_order() {
        let rows: Vec<_> = (0..8).map(|group| vec![flat(64, 64, 2 * group), flat(40, 50, 2 * group + 1)]).collect();
        let sheet = sheet(&rows).unwrap();
        let count = |level| sheet.pixels().iter().filter(|&&value| value == level).count();
        assert!((0..16).all(|level| count(level) == [64 * 64 * 3, 40 * 50 * 3][usize::from(level % 2)]));
        assert!((0..16).map(|level| sheet.pixels().iter().position(|&value| value == level)).is_sorted());
    }

    #[test]
    fn a_sheet_of_nothing_is_an_error() {
        assert!(input_error(sheet(&[vec![]])).contains("at least one"));
    }
}
