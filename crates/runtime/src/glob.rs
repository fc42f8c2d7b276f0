//! Patterns over module paths.

/// Whether `glob` matches `path` or a module that contains it. `*` is any run of characters, and `?` is any one.
pub(crate) fn covers(glob: &str, path: &str) -> bool {
    let ends = path.match_indices('.').map(|(end, _)| end).chain([path.len()]);
    ends.into_iter().any(|end| matches(glob.as_bytes(), &path.as_bytes()[..end]))
}

/// Goes back only to the latest `*`, so the time is never exponential.
fn matches(glob: &[u8], text: &[u8]) -> bool {
    let (mut at_glob, mut at_text, mut star) = (0, 0, None);
    while at_text < text.len() {
        match (glob.get(at_glob), star) {
            (Some(b'*'), _) => (at_glob, star) = (at_glob + 1, Some((at_glob + 1, at_text))),
            (Some(&wanted), _) if wanted == b'?' || wanted == text[at_text] => {
                (at_glob, at_text) = (at_glob + 1, at_text + 1)
            }
            (_, Some((after_star, eaten))) => {
                (at_glob, at_text, star) = (after_star, eaten + 1, Some((after_star, eaten + 1)))
            }
            (_, None) => return false,
        }
    }
    glob[at_glob..].iter().all(|rest| *rest == b'*')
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
