//! Mutates the weight fixtures at random and reads the results, for a given time.
//!
//!     cargo run -p sconce-formats --example fuzz_weights -- SECONDS [SEED]
//!
//! A debug build also catches arithmetic overflow. After a panic, the input is left at the path printed first.

use std::error::Error;
use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use candle_core::Device;
use sconce_formats::ErrorKind;
use sconce_formats::weights::WeightFile;
use sconce_kernels::Rng;

/// Lengths and offsets that sit on an edge.
const EDGES: [u64; 9] = [0, 1, 0x7f, 0xff, 0xffff, 0x7fff_ffff, 0xffff_ffff, i64::MAX as u64, u64::MAX];

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let limit = Duration::from_secs(arguments.next().ok_or("usage: fuzz_weights SECONDS [SEED]")?.parse()?);
    let mut rng = Rng::new(arguments.next().map_or(Ok(0), |seed| seed.parse())?);

    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/weights");
    let mut corpus = vec![fs::read(fixtures.join("written.pt"))?];
    for folder in ["readable", "refused", "objects", "sharded"] {
        for entry in fs::read_dir(fixtures.join(folder))? {
            corpus.push(fs::read(entry?.path())?);
        }
    }
    corpus.sort();
    let input = std::env::temp_dir().join(format!("sconce-fuzz-{}", std::process::id()));
    println!("mutating {} files into {}", corpus.len(), input.display());

    let (start, mut executions, mut opened, mut slowest) = (Instant::now(), 0u64, 0u64, Duration::ZERO);
    while start.elapsed() < limit {
        let mut bytes = corpus[rng.below(corpus.len())].clone();
        for _ in 0..1 << rng.below(4) {
            let donor = &corpus[rng.below(corpus.len())];
            mutate(&mut bytes, donor, &mut rng);
        }
        // Some file systems flush a file that is truncated and written again.
        let _ = fs::remove_file(&input);
        fs::write(&input, bytes)?;
        let began = Instant::now();
        match read_everything(&input) {
            Ok(()) => opened += 1,
            Err(error) => assert_eq!(error.kind(), ErrorKind::Input, "{error}"),
        }
        slowest = slowest.max(began.elapsed());
        executions += 1;
    }
    let _ = fs::remove_file(&input);
    println!("{executions} executions without a panic; {opened} were read in full; the slowest took {slowest:.0?}");
    Ok(())
}

fn read_everything(path: &Path) -> sconce_formats::Result<()> {
    let file = WeightFile::open(path)?;
    for key in file.top_level_keys()? {
        // A value past the limits is an error of its own, and the tensors must still be readable.
        if let Err(error) = file.metadata_value(&key) {
            assert_eq!(error.kind(), ErrorKind::Input, "{error}");
        }
    }
    for info in file.tensors() {
        assert_eq!(file.bytes(&info.name)?.len(), info.shape.iter().product::<usize>() * info.dtype.size());
        if info.dtype.loads_as().is_some() {
            assert_eq!(file.load(&info.name, &Device::Cpu)?.dims(), info.shape);
        }
    }
    Ok(())
}

/// Most changes keep the length, because moving a zip's entries spoils it before its pickle is reached.
fn mutate(bytes: &mut Vec<u8>, donor: &[u8], rng: &mut Rng) {
    if bytes.is_empty() {
        return;
    }
    let at = rng.below(bytes.len());
    let from = rng.below(donor.len());
    let piece = &donor[from..donor.len().min(from + 1 + rng.below(64))];
    let mut overwrite = |new: &[u8]| bytes[at..].iter_mut().zip(new).for_each(|(byte, new)| *byte = *new);
    match rng.below(16) {
        0..=2 => overwrite(&[rng.bits() as u8]),
        3..=5 => overwrite(&EDGES[rng.below(EDGES.len())].to_le_bytes()[..1 << rng.below(4)]),
        6..=7 => overwrite(piece),
        8 => overwrite(&piece[..1]),
        9..=10 => bytes[at] ^= 1 << rng.below(8),
        11..=12 => bytes[at] = bytes[at].wrapping_add_signed(rng.below(9) as i8 - 4),
        13 => drop(bytes.splice(at..at, piece.repeat(1 << rng.below(8)))),
        14 => drop(bytes.drain(at..bytes.len().min(at + piece.len()))),
        _ => bytes.truncate(at),
    }
}
