//! Keeps the structs and enums that Rust and CUDA both declare the same.
//!
//! The CUDA source states each layout in an assertion, which its compiler holds it to. The test that [`twin`] makes
//! holds that assertion to the Rust declaration, and prints the right one if they differ.

/// Makes the test `$test`. A struct lists its fields and an enum its variants, with `as` where CUDA's name differs.
macro_rules! twin {
    ($test:ident: struct $rust:ident as $cuda:ident in $file:literal { $($field:ident $(as $name:ident)?),+ }) => {
        #[test]
        fn $test() {
            // Fails to compile if a field is not listed.
            let _ = |$rust { $($field: _),+ }: $rust| ();
            let offsets = [$(([$(stringify!($name),)? stringify!($field)][0], std::mem::offset_of!($rust, $field))),+];
            let fields = offsets.iter().filter(|(name, _)| *name != "unused");
            let fields: Vec<String> = fields.map(|(name, offset)| format!("AT({name}, {offset})")).collect();
            let line = format!("TWIN({}, {}, {});", stringify!($cuda), size_of::<$rust>(), fields.join(" && "));
            $crate::gpu::twin::assert_stated(&line, $file, include_str!($file));
        }
    };
    ($test:ident: enum $rust:ident in $file:literal { $($variant:ident as $name:ident),+ }) => {
        #[test]
        fn $test() {
            // Fails to compile if a variant is not listed.
            let _ = |value: $rust| match value { $($rust::$variant => ()),+ };
            let values = [$(format!("{} == {}", stringify!($name), $rust::$variant as i64)),+];
            let size = format!("sizeof({}) == {}", stringify!($rust), size_of::<$rust>());
            let line = format!("static_assert({size} && {});", values.join(" && "));
            $crate::gpu::twin::assert_stated(&line, $file, include_str!($file));
        }
    };
}
pub(crate) use twin;

#[cfg(test)]
#[track_caller]
pub(crate) fn assert_stated(line: &str, file: &str, source: &str) {
    let squeeze = |text: &str| text.split_whitespace().collect::<String>();
    assert!(squeeze(source).contains(&squeeze(line)), "{file} must state the layout that Rust has:\n{line}");
}
