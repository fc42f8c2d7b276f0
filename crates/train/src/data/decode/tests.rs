use std::fs;

use super::*;
use crate::data::Filter;
use crate::data::testing::{digest, fixture, input_error, reference, shared_data};

/// JPEG leaves the rounding of its transform and colour conversion to the decoder.
const JPEG_LEVELS: u8 = 3;

fn largest_difference(a: &Image, b: &Image) -> u8 {
    assert_eq!((a.width(), a.height()), (b.width(), b.height()));
    a.pixels().iter().zip(b.pixels()).map(|(a, b)| a.abs_diff(*b)).max().unwrap()
}

#[test]
fn every_format_decodes_as_in_pillow() {
    let names: Vec<_> = fs::read_dir(fixture("formats")).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    assert!(names.len() > 20);
    let mut wrong = Vec::new();
    for name in names.iter().map(|name| name.to_str().unwrap()) {
        let expected = Image::open(fixture(&format!("decoded/{name}.png"))).unwrap();
        let allowed = if name.contains("jpg") { JPEG_LEVELS } else { 0 };
        match Image::open(fixture("formats").join(name)).map(|image| largest_difference(&image, &expected)) {
            Ok(difference) if difference <= allowed => {}
            other => wrong.push((name, other)),
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn a_file_cut_short_is_damaged() {
    for name in ["turned.jpg", "progressive.jpg", "restarts.jpg", "alpha.png", "rgb.bmp", "lossy.webp", "cmyk.tiff"] {
        let whole = fs::read(fixture("formats").join(name)).unwrap();
        // The last bytes of a PNG follow its pixels.
        for length in (0..whole.len() - 24).step_by(7) {
            assert!(Image::decode(&whole[..length]).is_err(), "{name} cut to {length} bytes");
        }
    }
}

#[test]
fn only_the_real_end_of_a_jpeg_counts() {
    let whole = fs::read(fixture("formats/grey.jpg")).unwrap();
    let with_trailer = [whole.as_slice(), b"\xff\xd8 a motion photo's video"].concat();
    assert_eq!(Image::decode(&with_trailer).unwrap(), Image::decode(&whole).unwrap());
    let cut_after_a_thumbnail = [&whole[..2], b"\xff\xe1\x00\x04\xff\xd9", &whole[2..whole.len() - 9]].concat();
    assert!(input_error(Image::decode(&cut_after_a_thumbnail)).contains("truncated"));
}

#[test]
fn a_huge_image_is_refused_by_its_header() {
    let mut jpeg = fs::read(fixture("formats/grey.jpg")).unwrap();
    let frame = jpeg.windows(2).position(|marker| marker == [0xff, 0xc0]).unwrap();
    jpeg[frame + 5..][..4].copy_from_slice(&[60_000u16.to_be_bytes(); 2].concat());
    assert!(input_error(Image::decode(&jpeg)).contains("60000x60000 image is past the limit"));
}

#[test]
#[ignore = "needs the shared data"]
fn real_files_decode_as_in_pillow() {
    type Expected = (String, [usize; 2], Option<u32>, Vec<u8>);
    let (folder, files) = (shared_data("image_formats"), reference::<Vec<Expected>>("shared_formats"));
    assert_eq!(crate::data::Dataset::open(&folder).unwrap().len(), files.len());
    for (name, size, exact, blocks) in files {
        let image = Image::open(folder.join(&name)).unwrap();
        assert_eq!([image.width(), image.height()], size, "{name}");
        assert!(exact.is_none_or(|expected| digest(&image) == expected), "{name}");
        let difference =
            largest_difference(&image.resize(4, 4, Filter::Box).unwrap(), &Image::new(4, 4, blocks).unwrap());
        assert!(difference <= 1, "{name} is off by {difference}");
    }
}

#[test]
#[ignore = "needs the shared data"]
fn real_jpegs_match_their_png_twins() {
    for name in ["cmyk-1", "cmyk-2", "gray", "progressive", "srgb-icc"] {
        let open = |kind| Image::open(shared_data(&format!("image_formats/jpeg/jpg-{name}.{kind}"))).unwrap();
        let difference = largest_difference(&open("jpg"), &open("png"));
        assert!(difference <= JPEG_LEVELS, "{name} is off by {difference}");
    }
}
