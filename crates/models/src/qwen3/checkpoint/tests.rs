use candle_core::DType;
use sconce_runtime::ops::Format;
use sconce_runtime::weights::WeightFile;
use sconce_runtime::{Precision, Runtime};

use super::tensors::Tensors;
use super::*;

#[test]
fn dequantising_and_quantising_equal_bitsandbytes() -> Result<()> {
    let file =
        WeightFile::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/qwen3/bitsandbytes.safetensors"))?;
    let (runtime, shape) = (Runtime::options().open()?, [130, 128]);
    let (site, rows) = (runtime.site("layer"), file.load("rows", runtime.device())?.to_dtype(DType::U32)?);
    let file = Tensors::with_stored_names(file);
    let values = |matrix: &Matrix, rows| {
        site.download(&site.unpack(&site.place(vec![matrix.clone()])?[0], rows, Precision::F32)?)
    };
    let stored = |name| bitsandbytes::matrix(&file, name, shape).map(Option::unwrap);
    for name in ["nf4", "nf4_double", "fp4"] {
        assert_eq!(values(&stored(name)?, Some(&rows))?, file.floats(&format!("{name}.dequantised"))?, "{name}");
    }
    // bitsandbytes multiplies by the row's maximum and then by 1/127, which rounds differently.
    let (ours, theirs) = (values(&stored("int8")?, Some(&rows))?, file.floats("int8.dequantised")?);
    assert!(ours.iter().zip(theirs).all(|(ours, theirs)| (ours - theirs).abs() <= 3.0 * f32::EPSILON * theirs.abs()));

    let weight = file.matrix("weight", &shape)?;
    assert_eq!(values(&site.quantise(&weight, Format::Nf4)?, None)?, values(&stored("nf4")?, None)?);
    // On the CPU it scales in f16 before it rounds, so only the distance to the true weights can be compared.
    let exact = values(&weight, None)?;
    let error = |got: Vec<f32>| got.iter().zip(&exact).map(|(got, exact)| (got - exact).powi(2)).sum::<f32>();
    assert!(error(values(&site.quantise(&weight, Format::Int8)?, None)?) <= error(values(&stored("int8")?, None)?));
    Ok(())
}
