use candle_core::DType;
use sconce_runtime::ops::Format;
use sconce_runtime::weights::WeightFile;
use sconce_runtime::{Precision, Runtime};

use super::tensors::Tensors;
use super::*;
use crate::qwen3::config::Packing;

fn fixture(name: &str) -> String {
    format!("{}/../../tests/fixtures/qwen3-formats/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// As the default device unpacks it.
fn values(matrix: Matrix) -> Result<Vec<f32>> {
    let site = Runtime::options().open()?.site("layer");
    site.download(&site.unpack(&site.place(vec![matrix])?[0], None, Precision::F32)?)
}

#[test]
fn every_gguf_type_equals_ggufs_own_dequantisation_or_is_refused() -> Result<()> {
    let file = Arc::new(Gguf::open(fixture("blocks.gguf"))?);
    for name in "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS".split(' ') {
        let expected = file.tensor(&format!("{name}.dequantised")).unwrap();
        let matrix = gguf::matrix(&file, name, [expected.shape[0], expected.shape[1]])?;
        assert_eq!(matrix.format().to_string(), name);
        let expected: Vec<f32> = expected.bytes.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect();
        assert_eq!(values(matrix)?, expected, "{name}");
    }
    let refusal = gguf::matrix(&file, "TQ2_0", [2, 256]).err().unwrap().to_string();
    assert!(refusal.contains("is TQ2_0, which is not supported"), "{refusal}");
    Ok(())
}

#[test]
fn fp8_awq_and_gptq_equal_their_makers_dequantisation() -> Result<()> {
    let file = Tensors::renamed(WeightFile::open(fixture("layers.safetensors"))?, str::to_owned)?;
    let gptq = |name| zero_point::matrix(&file, name, [32, 256], Packing::Gptq { zeros_less_one: true });
    for (name, unread, format) in [
        ("awq", zero_point::matrix(&file, "awq", [32, 256], Packing::Awq)?, Format::Int4By128),
        ("gptq", gptq("gptq")?, Format::Int4By32),
        ("gptq8", gptq("gptq8")?, Format::Int8By32),
        ("desc_act", gptq("desc_act")?, Format::F16),
        ("fp8", fp8::matrix(&file, "fp8", [32, 384], [16, 128])?, Format::Fp8),
    ] {
        let unread = unread.unwrap();
        assert_eq!(unread.notice.is_some(), name == "desc_act");
        let matrix = unread.read()?;
        assert_eq!(matrix.format(), format);
        let columns = matrix.shape()[1];
        let some_rows: Vec<f32> = values(matrix)?.chunks(columns).step_by(5).flatten().copied().collect();
        assert_eq!(some_rows, file.floats(&format!("{name}.dequantised"))?, "{name}");
    }
    Ok(())
}

#[test]
fn dequantising_and_quantising_equal_bitsandbytes() -> Result<()> {
    let file =
        WeightFile::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/qwen3/bitsandbytes.safetensors"))?;
    let (runtime, shape) = (Runtime::options().open()?, [130, 128]);
    let (site, rows) = (runtime.site("layer"), file.load("rows", runtime.device())?.to_dtype(DType::U32)?);
    let file = Tensors::renamed(file, str::to_owned)?;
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
