//! Suggestions for misspelt keys.

/// "Did you mean `x`?" if one of `known` is close to `given`, and otherwise the list of them.
pub fn suggest(given: &str, known: &[&str]) -> String {
    let closeness = |known: &str| strsim::jaro_winkler(&given.to_lowercase(), &known.to_lowercase());
    match known.iter().max_by(|a, b| closeness(a).total_cmp(&closeness(b))) {
        Some(best) if closeness(best) >= 0.8 => format!("Did you mean `{best}`?"),
        _ => format!("The choices are {}", known.join(", ")),
    }
}
