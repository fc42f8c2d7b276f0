//! Seeded property tests of the reader. `examples/fuzz_weights.rs` goes on where they stop.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::damaged::{archive, open_bytes, tensor};
use super::*;

/// A file is either refused as bad input, or can be read in full.
fn assert_all_or_nothing(bytes: &[u8]) {
    match open_bytes(bytes) {
        Err(error) => assert_eq!(error.kind(), ErrorKind::Input, "{error}"),
        Ok(file) => file.tensors().iter().for_each(|TensorInfo { name, dtype, shape, .. }| {
            assert_eq!(file.bytes(name).unwrap().len(), shape.iter().product::<usize>() * dtype.size());
        }),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), cases: 128, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_view_reads_the_elements_its_strides_name(offset in 0..20usize, axes in vec((0..4usize, 0..13usize), 0..5)) {
        let storage: Vec<u8> = (0..48i16).flat_map(i16::to_le_bytes).collect();
        // Each stored value is its own position.
        let mut expected = vec![offset as i16];
        for &(count, stride) in &axes {
            expected = expected.iter().flat_map(|start| (0..count).map(move |i| start + (i * stride) as i16)).collect();
        }
        let (shape, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
        let file = open_bytes(&archive(&tensor(offset, &shape, &strides), &storage));
        if expected.iter().all(|&position| position < 48) {
            let loaded = file.unwrap().load("tensor", &Device::Cpu).unwrap();
            prop_assert_eq!(loaded.dims(), shape);
            prop_assert_eq!(loaded.flatten_all().unwrap().to_vec1::<i16>().unwrap(), expected);
        } else {
            assert_refused(file, "truncated");
        }
    }

    #[test]
    fn changed_bytes_never_panic(
        name in select(&["zip2.pt", "zip5.pt", "deflated.pt", "legacy2.pt", "legacy4.pt", "python2.pt", "types.safetensors"][..]),
        changes in vec(any::<(Index, u8)>(), 1..4),
    ) {
        let mut bytes = fs::read(fixture("readable").join(name)).unwrap();
        for (index, byte) in changes {
            *index.get_mut(&mut bytes) = byte;
        }
        assert_all_or_nothing(&bytes);
    }

    #[test]
    fn any_order_of_opcodes_never_panics(
        opcodes in vec(select(&b"(012NNN)]]}}tldaesuRbQo\x85\x86\x87\x81\x92\x93\x94\x90\x91hq\x00"[..]), 0..12),
    ) {
        let tensors = tensor(0, &[2], &[1]).repeat(4);
        assert_all_or_nothing(&archive(&[tensors, opcodes].concat(), &[0; 4]));
    }

    #[test]
    fn both_writers_round_trip(shapes in proptest::collection::btree_map("[a-z.é\"\n]{0,6}", vec(0..4usize, 0..4), 1..5)) {
        let counting = |shape: Vec<usize>| {
            Tensor::from_iter(0..shape.iter().product::<usize>() as i64, &Device::Cpu).unwrap().reshape(shape).unwrap()
        };
        let tensors: Vec<_> = shapes.into_iter().map(|(name, shape)| (name, counting(shape))).collect();
        let folder = tempdir().unwrap();
        let paths = ["a.pt", "a.safetensors"].map(|name| folder.path().join(name));
        write_torch(&paths[0], &tensors).unwrap();
        write_safetensors(&paths[1], &tensors, &[]).unwrap();
        for file in paths.map(|path| WeightFile::open(path).unwrap()) {
            prop_assert_eq!(file.tensors().len(), tensors.len());
            for (name, tensor) in &tensors {
                prop_assert_eq!(&file.info(name).unwrap().shape, tensor.dims());
                let expected: Vec<u8> = (0..tensor.elem_count() as i64).flat_map(i64::to_le_bytes).collect();
                prop_assert_eq!(&*file.bytes(name).unwrap(), expected);
            }
        }
    }
}
