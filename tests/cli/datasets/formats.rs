//! Each way to save the same pictures gives the same scores, and what is not read is named.

use super::{EVAL, copy};
use crate::harness::{Sandbox, fixture, number};

/// The number of images and their error, which every pixel and the order bear on.
#[track_caller]
fn scores(sandbox: &Sandbox, data: &str) -> (f64, f64) {
    let result = sandbox.json(&format!("{EVAL} {data} --strict"));
    (number(&result["images"]), number(&result["mse"]))
}

#[track_caller]
fn assert_twins(twin: &str, folder: &str, files: &str) {
    let sandbox = Sandbox::new();
    let expected = scores(&sandbox, &format!("@datasets/{twin}"));
    for file in files.split(' ') {
        assert_eq!(scores(&sandbox, &format!("@datasets/{folder}/{file}")), expected, "{file}");
    }
}

#[test]
fn gzipped_archives_are_read() {
    assert_twins("twins/four", "packed", "shard.tar.gz two_streams.tgz");
}

#[test]
fn archives_of_archives_are_read() {
    assert_twins("twins/four", "packed", "nested.tar nested.tar.gz");
    Sandbox::new().says(&format!("{EVAL} @datasets/odd/too_deep.tar.gz"), 2, &["nested more than 4 deep"]);
}

#[test]
fn archives_joined_with_cat_are_read_to_the_end() {
    assert_twins("twins/four", "packed", "joined.tar");
}

#[test]
fn every_parquet_codec_is_read() {
    let files = "none.parquet snappy.parquet gzip.parquet brotli.parquet lz4.parquet zstd.parquet delta.parquet";
    assert_twins("twins/four", "packed", files);
}

#[test]
fn arrow_folders_and_files_are_read() {
    assert_twins("twins/four", "packed", "saved every_type.arrow legacy.arrow");
    let sandbox = Sandbox::new();
    sandbox.says(&format!("{EVAL} @datasets/odd/compressed.arrow"), 2, &["compressed Arrow file", "uncompressed"]);
    sandbox.says(&format!("{EVAL} @datasets/odd/null.arrow --strict"), 2, &["null.arrow[1]", "no image bytes"]);
}

#[test]
fn netpbm_files_are_read() {
    assert_twins("twins/rgb.png", "pictures", "rgb.ppm");
    assert_twins("twins/grey.png", "pictures", "grey.pgm grey_text.pgm grey_12_bits.pgm");
    assert_twins("odd/bilevel.png", "odd", "bilevel.pbm");
}

#[test]
fn big_tiff_is_read() {
    assert_twins("twins/rgb.png", "pictures", "rgb_big.tif");
    assert_twins("twins/grey.png", "pictures", "grey_big_palette.tif");
}

#[test]
fn float_tiffs_keep_their_brightness() {
    assert_twins("twins/rgb.png", "pictures", "rgb_float_255.tif rgb_half.tif rgb_planes.tif");
    assert_twins("twins/grey.png", "pictures", "grey_double.tif grey_signed.tif grey_int32.tif");
}

#[test]
fn twelve_bits_are_scaled_as_the_file_states() {
    let files = "grey_12_bits.png grey_12_bits_scaled.png grey_12_bits.tif grey_12_bits_packed.tif";
    assert_twins("twins/grey.png", "pictures", files);
}

#[test]
fn an_ambiguous_range_is_refused_by_name() {
    let sandbox = Sandbox::new();
    for file in ["12_bits.png", "12_bits.pgm", "12_bits.tif", "centred.tif", "radiance.tif"] {
        sandbox.says(&format!("{EVAL} @datasets/ambiguous/{file}"), 2, &[file, "range is ambiguous", "8 bits"]);
    }
}

#[test]
fn pictures_that_are_not_read_are_named() {
    let sandbox = Sandbox::new();
    copy(&sandbox, "twins/rgb.png", "data/a.png data/b.png");
    copy(&sandbox, "odd/pages.tif", "data/stack.tif");
    copy(&sandbox, "packed/nested.tar", "data/more.tar");
    let dicom = [&[0; 128][..], b"DICM"].concat();
    sandbox.write("data/scan.dcm", &dicom);
    sandbox.write("data/IM0001", &dicom);
    sandbox.write("data/photos.zip", "PK");
    sandbox.write("data/notes.txt", "P1 is the first patient");
    std::os::unix::fs::symlink("gone", sandbox.path("data/dogs")).unwrap();
    let words = ["scan.dcm", "DICOM", "not read: IM0001, photos.zip", "more.tar", "stack.tif", "opened: dogs"];
    sandbox.says(&format!("{EVAL} data"), 0, &words);
    let result = sandbox.json(&format!("{EVAL} data"));
    assert_eq!((number(&result["images"]), result["skipped"].as_array().unwrap().len()), (3.0, 1));
}

#[test]
fn what_tables_and_archives_leave_out_is_named() {
    let sandbox = Sandbox::new();
    copy(&sandbox, "odd/two_columns.parquet", "data/a-00000-of-00002.parquet");
    copy(&sandbox, "packed/legacy.arrow", "data/b.arrow data/cache-5f1e.arrow");
    // Cut between two members, where nothing else shows it.
    sandbox.write("data/cut.tar", &std::fs::read(fixture("datasets/packed/joined.tar")).unwrap()[..1024]);
    let words = ["not `mask`", "a-* has 1 of 2", "cache-5f1e.arrow", "cut short: cut.tar"];
    sandbox.says(&format!("{EVAL} data"), 0, &words);
    assert_eq!(sandbox.json(&format!("{EVAL} data"))["images"], 9);
}
