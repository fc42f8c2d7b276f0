//! Injected faults. They sit underneath the probe and the guard, which are not told about them.

use std::str::FromStr;

use candle_core::Tensor;
use sconce_kernels::{Backend, RouteFailure};
use serde::{Deserialize, Serialize};

use crate::{Error, Precision, Result, Route, glob};

const SYNTAX: &str =
    "dtype=f32|f16|bf16|all,kind=error|wrong|nan|crash|hang|oob|flip[,site=GLOB][,route=NAME][,min-k=N][,after=N]";

/// What a broken product does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Symptom {
    Error,
    Wrong,
    Nan,
    Crash,
    Hang,
    OutOfBounds,
    /// Changes one output of one linear product, once.
    Flip,
}

/// The routes that a fault hits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Routes {
    /// Sconce's fused kernels too.
    All,
    Libraries,
    One(Route),
}

/// A fault to inject, parsed from text such as `dtype=bf16,kind=wrong,site=decoder.*,min-k=1024,after=500`.
///
/// `kind` is `error`, `wrong` (finite and silent), `nan`, `crash`, `hang`, `oob` (a write out of bounds, on a GPU), or
/// `flip` (one output of one linear product, once, which needs `after`). `site`, `route` and `min-k` spare other modules,
/// other routes and shorter inner dimensions. `route=library` spares Sconce's own kernels. `after` spares the probes and
/// the job's first products.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    precision: Option<Precision>,
    symptom: Symptom,
    pub(crate) site: Option<String>,
    routes: Routes,
    min_k: usize,
    pub(crate) after: Option<u64>,
}

/// One product, as a fault sees it.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    /// `None` in the start-up probe.
    pub(crate) site: Option<&'a str>,
    /// `None` for our own fused kernels.
    pub(crate) route: Option<Route>,
    pub(crate) precision: Precision,
    pub(crate) k: usize,
    /// How many products the job has run before this one, or `None` in a probe.
    pub(crate) earlier: Option<u64>,
}

/// The lasting symptom of the first of `faults` that hits `target`.
pub(crate) fn symptom(faults: &[Fault], target: Target) -> Option<Symptom> {
    faults.iter().find(|fault| !fault.is_flip() && fault.hits(target)).map(|fault| fault.symptom)
}

impl Fault {
    pub(crate) fn is_flip(&self) -> bool {
        self.symptom == Symptom::Flip
    }

    pub(crate) fn hits(&self, target: Target) -> bool {
        let hits_route = match self.routes {
            Routes::All => true,
            Routes::Libraries => target.route.is_some_and(Route::is_library),
            Routes::One(route) => target.route == Some(route),
        };
        hits_route
            && self.precision.is_none_or(|precision| precision == target.precision)
            && self.min_k <= target.k
            && self.after.is_none_or(|after| target.earlier.is_some_and(|earlier| earlier >= after))
            && self.site.as_ref().is_none_or(|site| target.site.is_some_and(|path| glob::covers(site, path)))
    }
}

impl Symptom {
    /// Does the damage to a product that has just written `output`.
    pub(crate) fn strike(symptom: Option<Self>, backend: &Backend, output: &Tensor) -> Result<()> {
        match symptom {
            None | Some(Self::Flip) => Ok(()),
            Some(Self::Wrong) => backend.scale(output, 0.5),
            Some(Self::Nan) => backend.scale(output, f32::NAN),
            Some(Self::Error) => Err(RouteFailure::error("an injected error")),
            Some(Self::OutOfBounds) => backend.write_out_of_bounds(output),
            Some(Self::Hang) => loop {
                std::thread::park();
            },
            Some(Self::Crash) => {
                // SAFETY: these calls touch no memory. The standard library's own handler would swallow the signal.
                unsafe {
                    libc::signal(libc::SIGSEGV, libc::SIG_DFL);
                    libc::raise(libc::SIGSEGV);
                }
                std::process::abort()
            }
        }
    }
}

impl FromStr for Fault {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let invalid = |problem: String| Error::input(format!("{problem}; a fault is written {SYNTAX}"));
        let mut fault =
            Self { precision: None, symptom: Symptom::Error, site: None, routes: Routes::All, min_k: 0, after: None };
        let mut missing = vec!["dtype", "kind"];
        for entry in text.split(',').map(str::trim) {
            let (key, value) = entry.split_once('=').ok_or_else(|| invalid(format!("`{entry}` is not KEY=VALUE")))?;
            let number =
                || value.parse::<u64>().map_err(|_| invalid(format!("`{key}` must be a whole number, not `{value}`")));
            missing.retain(|required| *required != key);
            match (key, value) {
                ("dtype", "all") => fault.precision = None,
                ("dtype", _) => {
                    fault.precision = Some(value.parse().map_err(|_| invalid(format!("unknown dtype `{value}`")))?)
                }
                ("kind", "error") => fault.symptom = Symptom::Error,
                ("kind", "wrong") => fault.symptom = Symptom::Wrong,
                ("kind", "nan") => fault.symptom = Symptom::Nan,
                ("kind", "crash") => fault.symptom = Symptom::Crash,
                ("kind", "hang") => fault.symptom = Symptom::Hang,
                ("kind", "oob") => fault.symptom = Symptom::OutOfBounds,
                ("kind", "flip") => fault.symptom = Symptom::Flip,
                ("kind", _) => return Err(invalid(format!("unknown kind `{value}`"))),
                ("site", _) => fault.site = Some(value.into()),
                ("route", "library") => fault.routes = Routes::Libraries,
                ("route", _) => fault.routes = Routes::One(value.parse()?),
                ("min-k", _) => fault.min_k = number()? as usize,
                ("after", _) => fault.after = Some(number()?),
                _ => return Err(invalid(format!("unknown key `{key}`"))),
            }
        }
        if fault.is_flip() && fault.after.is_none() {
            missing.push("after");
        }
        missing.first().map_or(Ok(fault), |key| Err(invalid(format!("`{key}` is missing"))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_filter_spares_what_it_should() {
        let fault: Fault = "dtype=bf16,kind=nan,site=decoder.*,route=simd,min-k=64,after=10".parse().unwrap();
        let hit = Target {
            site: Some("decoder.head"),
            route: Some(Route::Simd),
            precision: Precision::Bf16,
            k: 64,
            earlier: Some(10),
        };
        let faults = [fault];
        assert_eq!(symptom(&faults, hit), Some(Symptom::Nan));
        for spared in [
            Target { site: Some("encoder.norm"), ..hit },
            Target { site: None, ..hit },
            Target { route: Some(Route::Portable), ..hit },
            Target { precision: Precision::F16, ..hit },
            Target { k: 63, ..hit },
            Target { earlier: Some(9), ..hit },
            Target { earlier: None, ..hit },
        ] {
            assert_eq!(symptom(&faults, spared), None);
        }
    }

    #[test]
    fn malformed_faults_name_the_cause() {
        for (text, cause) in [
            ("kind=nan", "`dtype` is missing"),
            ("dtype=f8,kind=nan", "`f8`"),
            ("dtype=all,kind=nan,after=x", "`after`"),
            ("dtype=all,kind=flip", "`after` is missing"),
            ("", "KEY=VALUE"),
        ] {
            assert!(text.parse::<Fault>().unwrap_err().to_string().contains(cause), "{text}");
        }
    }
}
