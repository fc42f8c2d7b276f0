//! Patterns over module paths.

use wildmatch::WildMatch;

/// Whether `glob` matches `path` or a module that contains it. `*` is any run of characters, and `?` is any one.
pub(crate) fn covers(glob: &str, path: &str) -> bool {
    let pattern = WildMatch::new(glob);
    let mut ends = path.match_indices('.').map(|(end, _)| end).chain([path.len()]);
    ends.any(|end| pattern.matches(&path[..end]))
}

#[cfg(test)]
mod tests {
    use super::covers;

    #[test]
    fn stars_cross_dots_and_a_module_covers_its_parts() {
        let path = "decoder.blocks.12.mlp.fc1";
        for glob in ["*", "decoder.*", "decoder", "*.mlp", "*fc?", "decoder.blocks.12", "*.blocks.*.fc1", path] {
            assert!(covers(glob, path), "{glob}");
        }
        for glob in ["", "encoder.*", "decoder.blocks.1", "mlp", "*.fc2", "decoder.blocks.12.mlp.fc1.*"] {
            assert!(!covers(glob, path), "{glob}");
        }
    }
}
