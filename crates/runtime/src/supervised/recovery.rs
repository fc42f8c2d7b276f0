//! The kernels in which a job's earlier processes died.

use serde::{Deserialize, Serialize};

use crate::{Precision, Route};

/// A product at a module.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Suspect {
    pub(crate) site: String,
    pub(crate) precision: Precision,
    /// `None` for the module's fused kernel.
    pub(crate) route: Option<Route>,
}

impl Suspect {
    /// A library's routes share code, and so fail together. Sconce's own kernels are treated alike.
    fn family(&self) -> (Precision, bool) {
        (self.precision, self.route.is_some_and(Route::is_library))
    }
}

#[derive(Serialize, Deserialize)]
struct Ban {
    suspect: Suspect,
    everywhere: bool,
    reason: String,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Recovery(Vec<Ban>);

impl Recovery {
    /// Steps the `suspect`'s module down the ladder. If one in its type has been before, the fault is not the module's,
    /// and all of them step down.
    pub(crate) fn step_down(&mut self, suspect: Suspect, symptom: &str) {
        let everywhere = self.0.iter().any(|ban| ban.suspect.precision == suspect.precision);
        let reason = format!("the job {symptom} in a product of {}", suspect.site);
        self.0.push(Ban { suspect, everywhere, reason });
    }

    pub(crate) fn why_banned(&self, product: &Suspect) -> Option<&str> {
        // Below these there is no rung, and starting again may still get on.
        if product.precision == Precision::F32 && matches!(product.route, Some(Route::Portable | Route::Host)) {
            return None;
        }
        let applies = |ban: &&Ban| {
            ban.suspect.family() == product.family() && (ban.everywhere || ban.suspect.site == product.site)
        };
        self.0.iter().find(applies).map(|ban| ban.reason.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ban_spreads_when_the_fault_moves_and_spares_the_last_rung() {
        let bf16 = |site: &str, route| Suspect { site: site.into(), precision: Precision::Bf16, route: Some(route) };
        let mut recovery = Recovery::default();
        recovery.step_down(bf16("a", Route::CublasLt), "crashed");
        assert!(recovery.why_banned(&bf16("a", Route::Cublas)).is_some());
        assert!(recovery.why_banned(&bf16("a", Route::TensorCores)).is_none());
        assert!(recovery.why_banned(&bf16("b", Route::CublasLt)).is_none());
        recovery.step_down(bf16("b", Route::CublasLt), "hung");
        assert_eq!(recovery.why_banned(&bf16("c", Route::CublasLt)), Some("the job hung in a product of b"));

        let last = Suspect { precision: Precision::F32, ..bf16("a", Route::Portable) };
        recovery.step_down(last.clone(), "crashed");
        assert!(recovery.why_banned(&last).is_none());
        assert!(recovery.why_banned(&Suspect { route: None, ..last }).is_some());
    }
}
