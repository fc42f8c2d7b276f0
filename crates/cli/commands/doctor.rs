use std::ffi::OsString;

use sconce::generate::ModelFiles;
use sconce::models::vision::Noise;
use sconce::runtime::doctor::{Check, Status, examine, kernel_suite};
use sconce::runtime::{AttentionMode, Drift, Report, Rng};
use sconce::train::checkpoint::open_model;
use sconce::train::data::Transform;
use sconce::{ErrorKind, Result, Runtime};
use serde_json::json;

use crate::common::Common;
use crate::console::{Console, table};
use crate::embedded;

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  sconce doctor\n  sconce doctor facebook/vit-mae-base --dtype f16\n  sconce doctor -- python train.py"
)]
pub struct Args {
    /// Also run this model, and show how far each module drifts from f32
    model: Option<String>,
    /// Repeat the start-up probes with this many different operands
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    repeat: u64,
    /// Only run every kernel against its f64 reference, at sizes from empty to large. --dtype narrows it to one type
    #[arg(long, conflicts_with_all = ["model", "repeat"])]
    kernels: bool,
    /// With --kernels, run just this one. Repeatable
    #[arg(long, requires = "kernels", value_name = "NAME")]
    only: Vec<String>,
    /// With --kernels, leave this one out. Repeatable
    #[arg(long, requires = "kernels", value_name = "NAME")]
    skip: Vec<String>,
    /// With --kernels, print failures only
    #[arg(long, requires = "kernels")]
    quiet: bool,
    /// Only run this program, and examine the CUDA libraries that it loads
    #[arg(last = true, value_name = "COMMAND", conflicts_with_all = ["model", "repeat", "kernels"])]
    pub program: Vec<OsString>,
}

fn check_table<'a>(checks: impl Iterator<Item = &'a Check>) -> String {
    table(checks.map(|check| [check.status.to_string(), check.dtype.clone(), check.name.clone(), check.detail.clone()]))
}

pub fn run(args: &Args, common: &Common, console: &Console) -> Result<u8> {
    let options = common.runtime_options(console)?;
    if args.kernels {
        let checks = kernel_suite(&options, &args.only, &args.skip)?;
        let failed = checks.iter().filter(|check| check.status == Status::Fail).count();
        let rows = check_table(checks.iter().filter(|check| !args.quiet || check.status == Status::Fail));
        console.result(
            json!({ "checks": checks }),
            format_args!("{rows}kernels: {} passed, {failed} failed", checks.len() - failed),
        );
        return Ok(u8::from(failed > 0));
    }
    let (name, hub) = (args.model.as_deref(), common.hub(console));
    let files =
        name.filter(|name| ModelFiles::recognises(name, &hub)).map(|name| ModelFiles::open(name, &hub)).transpose()?;
    let blueprint = name.filter(|_| files.is_none()).map(|name| open_model(name, &hub)).transpose()?;
    let options = if files.is_some() { options.attention(AttentionMode::Fused) } else { options };
    // The report has all that the notices would say.
    let options = options.on_notice(|_| ());
    let mut examination = examine(&options, args.repeat)?;
    let runtime = match options.clone().open() {
        Err(error) if error.kind() == ErrorKind::Input => return Err(error),
        opened => opened,
    };
    let (model_checks, drift) = match (&runtime, blueprint, files) {
        (Ok(runtime), Some(blueprint), _) => (Vec::new(), image_drift(runtime, &blueprint)?),
        (Ok(runtime), _, Some(files)) => files.examine(&options, runtime)?,
        _ => Default::default(),
    };
    let any = |status| model_checks.iter().any(|check| check.status == status);
    let is_safe = runtime.is_ok() && (any(Status::Pass) || !any(Status::Fail));
    examination.checks.extend(model_checks);
    examination
        .checks
        .extend(runtime.as_ref().err().map(|error| Check::new("a safe route", "f32", Status::Fail, error)));

    let report = runtime.as_ref().ok().map(Runtime::report);
    let mut text = table(examination.machine.iter().map(|(label, value)| [label.clone(), value.clone()]));
    text.extend(examination.findings.iter().map(|finding| format!("\nproblem: {finding}\n")));
    text += &format!(
        "\n{}\n{}",
        check_table(examination.checks.iter()),
        report.as_ref().map_or("policy: none is safe\n".into(), policy)
    );
    if !drift.is_empty() {
        let rows =
            drift.iter().map(|drift| [drift.site.clone(), drift.dtype.to_string(), format!("{:.1e}", drift.error)]);
        text += &format!("\nrelative drift from f32:\n{}", table(rows));
    }
    let mut value = json!(examination);
    (value["runtime"], value["drift"]) = (json!(report), json!(drift));
    console.result(value, text);
    Ok(if is_safe { 0 } else { 3 })
}

fn policy(report: &Report) -> String {
    let mut text = format!(
        "policy: {} on {}, {} fallbacks, {} modules pinned\n",
        report.dtype,
        report.device,
        report.fallbacks.len(),
        report.pinned.len()
    );
    text.extend(report.fallback_sentences().iter().map(|sentence| format!("  {sentence}\n")));
    text
}

fn image_drift(runtime: &Runtime, blueprint: &sconce::models::vision::Blueprint) -> Result<Vec<Drift>> {
    let model = blueprint.load(runtime)?;
    runtime.check_pins()?;
    let photo =
        Transform::AdmCentreCrop { size: model.image_size() }.apply(&embedded::photos().load(0)?, &mut Rng::new(0))?;
    runtime.drift(|| model.reconstruct(photo.pixels(), &[Noise::Seeded(Rng::new(0))]).map(drop))
}
