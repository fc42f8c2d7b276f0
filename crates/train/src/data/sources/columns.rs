//! Choosing the column of a table that holds its images.

use sconce_runtime::{Error, Result};

/// Names that pick the image column when there are several binary ones.
const USUAL_NAMES: [&str; 5] = ["image", "img", "jpg", "png", "webp"];

/// Those of the column that holds each image's class.
pub(super) const LABEL_NAMES: [&str; 2] = ["label", "labels"];

/// A column without columns inside it.
pub(super) struct Column {
    /// With those of the structs around it: `image.bytes`.
    pub name: String,
    pub is_binary: bool,
    /// Whether a row can have many values.
    pub is_in_list: bool,
}

/// The index of the binary column, alone or inside a struct such as `image: {bytes, path}`, or why there is none.
pub(super) fn choose(columns: &[&Column], remarks: &mut Vec<String>) -> Result<Result<usize, String>> {
    let name = |index: usize| columns[index].name.trim_end_matches(".bytes");
    let binary: Vec<usize> = (0..columns.len()).filter(|&index| columns[index].is_binary).collect();
    let single: Vec<usize> = binary.iter().copied().filter(|&index| !columns[index].is_in_list).collect();
    let usual = USUAL_NAMES.iter().find_map(|usual| single.iter().find(|&&index| name(index) == *usual));
    let chosen = match (usual, single.as_slice()) {
        (Some(&chosen), _) | (None, &[chosen]) => chosen,
        (None, []) => {
            return Ok(Err(match binary.first() {
                Some(&list) => format!("the column `{}` is in a list. Save one image a row", name(list)),
                None => "no column holds encoded images".into(),
            }));
        }
        (None, several) => {
            let names: Vec<&str> = several.iter().map(|&index| columns[index].name.as_str()).collect();
            return Err(Error::input(format!("several columns could be the images: {}", names.join(", ")))
                .advise("Name the right one `image`"));
        }
    };
    let others: Vec<&str> = binary.iter().filter(|&&index| index != chosen).map(|&index| name(index)).collect();
    if !others.is_empty() {
        remarks.push(format!("the column `{}` is read, and not `{}`", name(chosen), others.join("`, `")));
    }
    if columns.iter().any(|column| column.name == "split") {
        remarks.push("every row is read, whatever its column `split` says".into());
    }
    Ok(Ok(chosen))
}
