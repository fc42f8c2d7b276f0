use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use tempfile::TempDir;

use crate::data::testing::{fixture, input_error, load_all, noise};
use crate::data::{Dataset, Image};

/// What each file of `sources/` holds.
fn pictures() -> Vec<Image> {
    (0..5).map(|seed| noise(9, 6, seed)).collect()
}

fn names(dataset: &Dataset) -> Vec<String> {
    (0..dataset.len()).map(|index| dataset.name(index)).collect()
}

fn folder_of_pngs(names: &[&str]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    names.iter().enumerate().for_each(|(seed, name)| noise(9, 6, seed).save_png(folder.path().join(name)).unwrap());
    folder
}

fn copy_into(folder: &TempDir, fixtures: &[&str]) {
    for name in fixtures {
        fs::copy(fixture(name), folder.path().join(Path::new(name).file_name().unwrap())).unwrap();
    }
}

#[test]
fn every_kind_of_source_gives_the_same_images_in_any_order() {
    let folder = folder_of_pngs(&["0.png", "1.png", "2.png", "3.png", "4.png"]);
    let mut files = vec!["shard.tar", "nhwc.npy", "nchw_float.npy", "rgba.npy", "stored.npz", "deflated.npz"];
    if cfg!(feature = "parquet") {
        files.extend(["snappy.parquet", "zstd.parquet"]);
    }
    for path in files.iter().map(|name| fixture("sources").join(name)).chain([folder.path().to_owned()]) {
        let (dataset, order) = (Dataset::open(&path).unwrap(), [4, 0, 3, 3, 1]);
        assert_eq!(load_all(&dataset.subset(order.into())), order.map(|seed| noise(9, 6, seed)), "{path:?}");
        assert_eq!(load_all(&dataset), pictures(), "{path:?}");
    }
}

#[test]
fn the_labels_that_archives_and_tables_state_follow_their_images() {
    let mut files = vec![
        ("sources/shard.tar", Some([7, 7, 7])),
        ("odd/labelled.arrow", Some([-1, 3, 300])),
        ("sources/nhwc.npy", None),
    ];
    if cfg!(feature = "parquet") {
        files.extend([("sources/snappy.parquet", Some([4, 0, 1])), ("sources/zstd.parquet", None)]);
    }
    for (name, labels) in files {
        let dataset = Dataset::open(fixture(name)).unwrap().subset(vec![4, 0, 1]);
        assert_eq!(dataset.stated_labels().unwrap(), labels.map(Vec::from), "{name}");
    }
    let named_classes = Dataset::open(fixture("../datasets/packed/every_type.arrow")).unwrap();
    assert_eq!(named_classes.stated_labels().unwrap(), None);
}

#[test]
fn shards_follow_one_another_and_label_files_are_passed_over() {
    let folder = tempfile::tempdir().unwrap();
    copy_into(&folder, &["sources/shard.tar", "sources/deflated.npz", "odd/labels.npy"]);
    let dataset = Dataset::open(&folder).unwrap();
    assert_eq!(names(&dataset)[4..6], ["deflated.npz[4]", "shard.tar/花/0.png"]);
    assert_eq!(load_all(&dataset), [pictures(), pictures()].concat());
}

#[test]
fn a_folder_is_taken_in_bytewise_order_whatever_the_extensions() {
    let visible = ["B.PNG", "a-b.jpg", "a.dat", "a/deep/bare", "é/花.png"];
    let folder = folder_of_pngs(&[visible.as_slice(), &[".hidden.png", ".cache/a.png"]].concat());
    fs::write(folder.path().join("notes.txt"), "BMW owners' club photos").unwrap();
    fs::write(folder.path().join("backup.tar"), "not even an archive").unwrap();
    let dataset = Dataset::open(&folder).unwrap();
    assert_eq!(names(&dataset), visible);
    assert_eq!(load_all(&dataset), pictures());
    assert_eq!(names(&Dataset::open(folder.path().join("a.dat")).unwrap()), ["a.dat"]);
}

#[test]
fn links_are_followed_and_loops_add_nothing() {
    let folder = folder_of_pngs(&["data/real/0.png", "elsewhere/1.png", "neighbour.png"]);
    let data = folder.path().join("data");
    let links = [("real", "alias"), ("..", "up"), ("..", "real/loop"), ("self", "self"), ("../elsewhere", "more")];
    for (target, link) in links.into_iter().chain([("real/0.png", "twin.png"), ("gone", "lost.png")]) {
        symlink(target, data.join(link)).unwrap();
    }
    let dataset = Dataset::open(&data).unwrap();
    assert_eq!(names(&dataset), ["lost.png", "more/1.png", "real/0.png", "twin.png"]);
    assert!(input_error(dataset.load(0)).contains("data/lost.png"));
}

#[test]
fn missing_empty_and_mixed_folders_are_told_apart() {
    let folder = tempfile::tempdir().unwrap();
    assert!(input_error(Dataset::open(folder.path().join("absent"))).contains("absent does not exist"));
    assert!(input_error(Dataset::open(&folder)).contains("holds no images"));
    copy_into(&folder, &["sources/shard.tar", "formats/rgb.bmp"]);
    assert!(input_error(Dataset::open(&folder)).contains("both loose images (rgb.bmp) and packed ones (shard.tar)"));
}

#[test]
fn the_fingerprint_follows_the_names_and_not_the_place() {
    let of = |names: &[&str]| Dataset::open(folder_of_pngs(names)).unwrap().fingerprint();
    assert_eq!(of(&["a.png", "b.png"]), of(&["a.png", "b.png"]));
    assert_ne!(of(&["a.png", "b.png"]), of(&["a.png", "c.png"]));
}

#[test]
fn subsets_nest_and_refuse_what_is_out_of_range() {
    let subset = Dataset::open(fixture("sources/nhwc.npy")).unwrap().subset(vec![4, 2]).subset(vec![1, 2]);
    assert_eq!(subset.name(0), "nhwc.npy[2]");
    assert!(input_error(subset.load(1)).contains("no image 1"));
}

#[test]
fn grey_arrays_and_single_images_are_read() {
    let grey: Vec<u8> = noise(9, 6, 4).pixels().iter().step_by(3).flat_map(|&red| [red; 3]).collect();
    assert_eq!(Dataset::open(fixture("odd/grey.npy")).unwrap().load(4).unwrap().pixels(), grey);
    assert_eq!(load_all(&Dataset::open(fixture("odd/single.npy")).unwrap()), pictures()[..1]);
}

#[test]
fn unusable_arrays_are_refused_with_the_reason() {
    for (name, reason) in [
        ("labels.npy", "shape [5]"),
        ("int16.npy", "16-bit integers"),
        ("unscaled.npy", "between 0 and 1"),
        ("fortran.npy", "Fortran order"),
        ("two.npz", "x_train, x_test"),
    ] {
        let message = input_error(Dataset::open(fixture("odd").join(name)));
        assert!(message.contains(name) && message.contains(reason), "{message}");
    }
}

#[test]
#[cfg(feature = "parquet")]
fn parquet_rows_without_bytes_are_damaged_images() {
    let dataset = Dataset::open(fixture("odd/nulls.parquet")).unwrap();
    assert!(input_error(dataset.load(1)).contains("nulls.parquet[1]: the row has no image bytes"));
    assert!(input_error(dataset.load(2)).contains("no image bytes"));
    assert_eq!(dataset.load(3).unwrap(), noise(9, 6, 3));
    assert!(input_error(Dataset::open(fixture("odd/captions.parquet"))).contains("no column"));
}

#[test]
fn a_truncated_container_is_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    for (name, length) in [("shard.tar", 1600), ("nhwc.npy", 500), ("deflated.npz", 500), ("snappy.parquet", 900)] {
        let path = folder.path().join(name);
        fs::write(&path, &fs::read(fixture("sources").join(name)).unwrap()[..length]).unwrap();
        assert!(input_error(Dataset::open(&path)).contains(name));
    }
}

#[test]
fn the_content_fingerprint_follows_the_pixels_and_not_the_place() {
    let mut files = vec!["sources/nhwc.npy", "sources/shard.tar", "formats/rgb.bmp", "../datasets/packed/legacy.arrow"];
    if cfg!(feature = "parquet") {
        files.push("../datasets/packed/none.parquet");
    }
    for name in files {
        let folder = tempfile::tempdir().unwrap();
        copy_into(&folder, &[name]);
        let path = folder.path().join(Path::new(name).file_name().unwrap());
        let of = |path: &Path| Dataset::open(path).unwrap().content_fingerprint();
        assert_eq!(of(&path), of(&fixture(name)), "{name}");
        // One byte of the first image, so that no size changes.
        let mut bytes = fs::read(&path).unwrap();
        let position = bytes.windows(4).position(|chunk| chunk == b"IDAT").map_or(200, |start| start + 20);
        bytes[position] ^= 1;
        fs::write(&path, bytes).unwrap();
        assert_ne!(of(&path), of(&fixture(name)), "{name}");
    }
}

#[test]
#[cfg(feature = "parquet")]
fn repeated_parquet_rows_may_outgrow_their_stated_size() {
    let four = load_all(&Dataset::open(fixture("../datasets/twins/four")).unwrap());
    let twins = [(); 2].map(|()| Dataset::open(fixture("../datasets/odd/repeats.parquet")).unwrap());
    for repeats in &twins {
        assert_eq!(load_all(repeats), [&four[..]; 3].concat());
    }
}

#[test]
fn a_damaged_arrow_file_never_panics_and_a_cut_one_is_noticed() {
    let whole = fs::read(fixture("../datasets/packed/every_type.arrow")).unwrap();
    let file = tempfile::Builder::new().suffix(".arrow").tempfile().unwrap();
    for position in 0..whole.len() {
        let mut damaged = whole.clone();
        damaged[position] ^= 0xff;
        fs::write(&file, damaged).unwrap();
        // Not through `Dataset`, which would catch a panic.
        super::arrow::open(file.path(), &mut Vec::new()).ok();
    }
    let whole = fs::read(fixture("../datasets/packed/legacy.arrow")).unwrap();
    for length in 0..whole.len() {
        fs::write(&file, &whole[..length]).unwrap();
        assert!(!Dataset::open(&file).is_ok_and(|images| images.notes().is_empty()), "cut to {length} bytes");
    }
}
