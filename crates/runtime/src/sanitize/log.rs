//! Reads compute-sanitizer's text log: a headline for each record, with its details indented below it.

use super::{Allocation, Finding, FindingKind, Side, SourceLine};

const PREFIX: &str = "=========";
/// The error that every CUDA call returns once the tool has stopped a faulty kernel.
const AFTERMATH: &str = "(error 719)";
const CRASHED: &str = "Error: process didn't terminate successfully";

#[derive(Debug, Default)]
pub(super) struct Log {
    pub(super) findings: Vec<Finding>,
    /// The count in the closing summary, which only a tool that watched to the end writes.
    pub(super) errors: Option<u64>,
    /// The first thing that the tool said about its own failure to check.
    pub(super) complaint: Option<String>,
    pub(super) crashed: bool,
}

impl Log {
    pub(super) fn parse(text: &str) -> Self {
        let mut log = Self::default();
        let mut lines = text.lines().filter_map(|line| line.strip_prefix(PREFIX)).peekable();
        while let Some(headline) = lines.next() {
            let details = std::iter::from_fn(|| lines.next_if(|line| line.starts_with("  ")).map(str::trim));
            log.add(headline.trim(), &details.collect::<Vec<_>>());
        }
        log
    }

    fn add(&mut self, headline: &str, details: &[&str]) {
        if let Some(count) = headline.strip_prefix("ERROR SUMMARY:").or(headline.strip_prefix("RACECHECK SUMMARY:")) {
            // A second summary line counts the errors that were past the print limit.
            self.errors = self.errors.max(leading_number(count));
        } else if headline.starts_with(CRASHED) {
            self.crashed = true;
        } else if let Some(finding) = finding(headline, details) {
            self.merge(finding);
        } else if ["Error", "Fatal", "Internal Sanitizer Error", "Target application doesn't exist"]
            .iter()
            .any(|start| headline.starts_with(start))
        {
            self.complaint.get_or_insert_with(|| without_severity(headline).to_owned());
        }
    }

    fn merge(&mut self, new: Finding) {
        if new.description.contains(AFTERMATH) && self.has_kernel_findings() {
            return;
        }
        let same = |old: &&mut Finding| {
            (old.kind, &old.description, &old.kernel, &old.source, &old.called_from, &old.races_with)
                == (new.kind, &new.description, &new.kernel, &new.source, &new.called_from, &new.races_with)
        };
        match self.findings.iter_mut().find(same) {
            Some(old) => old.count += 1,
            None => self.findings.push(new),
        }
    }

    pub(super) fn has_kernel_findings(&self) -> bool {
        self.findings.iter().any(|finding| finding.kernel.is_some())
    }
}

fn finding(headline: &str, details: &[&str]) -> Option<Finding> {
    let headline = without_severity(headline);
    let mut finding =
        Finding { kind: kind(headline, details), description: headline.to_owned(), count: 1, ..Finding::default() };
    finding.access_bytes = after(headline, "of size ").and_then(leading_number);
    if finding.kind == FindingKind::Race
        && let Some((description, place)) = headline.split_once(" at ")
    {
        finding.description = description.replace("Race reported between", "Race on shared memory:");
        (finding.kernel, finding.source) = frame(place);
    }
    for line in details {
        if let Some(place) = line.strip_prefix("at ") {
            (finding.kernel, finding.source) = frame(place);
        } else if let Some(place) = line.strip_prefix("Device Frame: ") {
            let (function, source) = frame(place);
            finding.kernel = function;
            finding.called_from.extend(source);
        } else if let Some(place) = after(line, " access at ").filter(|_| finding.kind == FindingKind::Race) {
            finding.races_with.extend(frame(place).1);
        } else if line.contains("nearest allocation") {
            finding.allocation = allocation(line);
        } else if ["Access to ", "Access at ", "Address ", "Uninitialized access "].iter().any(|s| line.starts_with(s))
        {
            finding.address = finding.address.or(address(line));
        }
    }
    (finding.kind != FindingKind::Other || finding.kernel.is_some() || headline.starts_with("Host API"))
        .then_some(finding)
}

fn kind(headline: &str, details: &[&str]) -> FindingKind {
    let says = |words: &str| headline.contains(words) || details.iter().any(|line| line.contains(words));
    match headline {
        _ if headline.starts_with("Program hit") => FindingKind::ApiError,
        _ if headline.starts_with("Race reported") => FindingKind::Race,
        _ if headline.starts_with("Barrier error") => FindingKind::Barrier,
        _ if says("Uninitialized ") => FindingKind::Uninitialized,
        _ if says("is misaligned") => FindingKind::Misaligned,
        _ if says("is out of bounds") => FindingKind::OutOfBounds,
        _ => FindingKind::Other,
    }
}

/// Reads `function+0x60 in file.cu:7`, or older releases' `0x60 in file.cu:7:function`. Either may lack the source.
fn frame(place: &str) -> (Option<String>, Option<SourceLine>) {
    let source =
        |file: &str, line| Some(SourceLine { file: file.to_owned(), line: leading_number(line)?.try_into().ok()? });
    if let Some(rest) = after(place, " in ").filter(|_| place.starts_with("0x")) {
        let with_source = rest.match_indices(':').find_map(|(colon, _)| {
            let (line, function) = rest[colon + 1..].split_once(':')?;
            Some((Some(function.to_owned()), Some(source(&rest[..colon], line)?)))
        });
        return with_source.unwrap_or((Some(rest.to_owned()), None));
    }
    let (function, rest) = place.split_once("+0x").unwrap_or((place, ""));
    let position = after(rest, " in ").and_then(|position| position.rsplit_once(':'));
    (Some(function.to_owned()), position.and_then(|(file, line)| source(file, line)))
}

/// Reads `and is 16 bytes before the nearest allocation at 0x7f00 of size 1,024 bytes`.
fn allocation(line: &str) -> Option<Allocation> {
    let sides = [(" before ", Side::Before), (" after ", Side::After), (" inside ", Side::Inside)];
    Some(Allocation {
        address: address(line)?,
        bytes: leading_number(after(line, "of size ")?)?,
        side: sides.into_iter().find(|(word, _)| line.contains(word))?.1,
        distance: after(line, "is ").and_then(leading_number).unwrap_or(0),
    })
}

fn without_severity(headline: &str) -> &str {
    headline.strip_prefix("Error: ").or(headline.strip_prefix("Warning: ")).unwrap_or(headline)
}

fn after<'a>(text: &'a str, words: &str) -> Option<&'a str> {
    Some(text.split_once(words)?.1)
}

fn address(line: &str) -> Option<u64> {
    u64::from_str_radix(after(line, "0x")?.split(|c: char| !c.is_ascii_hexdigit()).next()?, 16).ok()
}

/// The first word as a number, whatever separates its thousands.
fn leading_number(text: &str) -> Option<u64> {
    text.trim_start().split(' ').next()?.replace(|c: char| !c.is_alphanumeric(), "").parse().ok()
}
