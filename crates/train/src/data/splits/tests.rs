use super::*;

/// Each file's split and role, as `name:T`, `name:V`, `name:X` (test), `name` or `-`.
fn splits_of(paths: &str) -> String {
    let is_packed = |path: &str| !path.ends_with(".png");
    let item = |(index, path)| Item { index, path, packed: is_packed(path) };
    let items: Vec<Item> = paths.split(' ').enumerate().map(item).collect();
    let mut labels = vec![String::new(); items.len()];
    for part in Splits::find(&items).parts {
        let role = match part.role {
            Some(Role::Training) => ":T",
            Some(Role::Validation) => ":V",
            Some(Role::Test) => ":X",
            None => "",
        };
        for &index in &part.items {
            labels[index] += &format!("{}{role}", part.name.as_deref().unwrap_or("-"));
        }
    }
    labels.join(" ")
}

#[test]
fn published_layouts_are_recognised() {
    for (paths, expected) in [
        ("train2017/a.png val2017/a.png unlabeled2017/a.png", "train2017:T val2017:V unlabeled2017"),
        ("images/Training/a.png images/Testing/a.png logo.png", "Training:T Testing:X -"),
        ("seg_train/a.png seg_test/a.png seg_pred/a.png", "seg_train:T seg_test:X seg_pred"),
        ("trainA/a.png trainB/a.png testA/a.png testB/a.png", "trainA:T trainB:T testA:X testB:X"),
        ("DIV2K_train_HR/a.png DIV2K_valid_HR/a.png", "DIV2K_train_HR:T DIV2K_valid_HR:V"),
        ("data/train-00000-of-00001-5f1e.parquet data/dev_hard-00000-of-00001.parquet", "train:T dev_hard:V"),
        ("cc-train-0000.tar cc-train-0001.tar.gz cc-validation-0000.tar", "train:T train:T validation:V"),
        ("ILSVRC2012_img_train.tar ILSVRC2012_img_val.tar", "train:T val:V"),
        ("photos-000.tar photos-val-000.tar", "photos val:V"),
        ("x_train.npy x_test.npy", "train:T test:X"),
        ("day/data-00000-of-00001.arrow night/data-00000-of-00001.arrow", "day night"),
        ("train_1.png train_2.png test_1.png cover.png", "train:T train:T test:X -"),
        ("data/train/a.png data/val/a.png test/a.png", "train:T val:V test:X"),
    ] {
        assert_eq!(splits_of(paths), expected, "{paths}");
    }
}

#[test]
fn classes_are_not_splits() {
    for (paths, expected) in [
        ("bullet_train/a.png test_tube/a.png valley/a.png", "- - -"),
        ("valid/a.png invalid/a.png", "- -"),
        ("train/bus/a.png train/train/a.png val/train/a.png", "train:T train:T val:V"),
        ("train/bus/a.png train/train/a.png", "train:T train:T"),
        ("bus/train/a.png bus/test/a.png train/train/a.png train/test/a.png", "train:T test:X train:T test:X"),
        ("train.png test.png a.png b.png", "- - - -"),
        ("train_val/a.png other/a.png", "- -"),
    ] {
        assert_eq!(splits_of(paths), expected, "{paths}");
    }
}
