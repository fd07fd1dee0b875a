//! Runs the target that `FUZZ_TARGET` names under libFuzzer, and first puts its seeds in the folder `FUZZ_CORPUS`.

#![no_main]

use std::sync::LazyLock;

use syncline_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").unwrap();
    TARGETS.iter().find(|target| target.name == name).expect("FUZZ_TARGET names a target")
});

libfuzzer_sys::fuzz_target!(
    init: for (number, seed) in (TARGET.seeds)().iter().enumerate() {
        std::fs::write(format!("{}/seed-{number}", std::env::var("FUZZ_CORPUS").unwrap()), seed).unwrap();
    },
    |input: &[u8]| {
        (TARGET.run)(input);
    }
);
