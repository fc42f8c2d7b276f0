//! The commands of `docs/paper.md`, as they are written there, with small models in place of the released ones.

use crate::harness::*;

/// What makes each command that holds this word quick, and independent of the network.
const STAND_INS: [(&str, &str); 3] = [
    (
        "train",
        "--set model.encoder.from=@vision/rae/encoder --set model.image_size=16 --set model.decoder.patch=4 \
               --set model.decoder.width=12 --set model.decoder.layers=1 --set model.decoder.heads=1 --set train.steps=2",
    ),
    ("--fid", "--inception @fid/inception.safetensors"),
    ("--lpips", "--vgg @adversarial/vgg.safetensors"),
];

#[test]
fn the_walk_through_runs() {
    let sandbox = Sandbox::new();
    for (index, folder) in ["train/a", "train/b", "val/a", "val/b"].iter().enumerate() {
        let image = std::fs::read(fixture(&format!("vision/images/{index}.png"))).unwrap();
        sandbox.write(&format!("photos/{folder}/{index}.png"), image);
    }
    let page = include_str!("../../../docs/paper.md");
    let commands: Vec<&str> = page.lines().filter_map(|line| line.strip_prefix("    sconce ")).collect();
    assert!(commands.len() >= 6);
    for command in commands {
        let mut line = command.replace("--lpips", "--lpips @adversarial/heads.pth").replace("[2,5,8,11]", "[0,1]");
        line = line.replace('"', "");
        for (word, flags) in STAND_INS {
            if command.starts_with(word) || (word.starts_with('-') && command.contains(word)) {
                line = format!("{line} {flags}");
            }
        }
        sandbox.expect(&line, 0);
    }
}
