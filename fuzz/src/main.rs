//! libFuzzer over the target that `FUZZ_TARGET` names, after writing its seeds to `FUZZ_SEEDS`.
//! Without a target it prints their names.

#![no_main]

mod targets;

use std::path::Path;
use std::sync::LazyLock;

use targets::{TARGETS, Target, numbers};

static CHOSEN: LazyLock<&Target> = LazyLock::new(|| {
    let wanted = std::env::var("FUZZ_TARGET").ok();
    TARGETS.iter().find(|target| Some(target.name) == wanted.as_deref()).unwrap_or_else(|| {
        let names = TARGETS.iter().map(|target| target.name).collect::<Vec<_>>().join(" ");
        match &wanted {
            Some(wanted) => eprintln!("there is no fuzz target {wanted:?}; choose from: {names}"),
            None => println!("{names}"),
        }
        std::process::exit(wanted.is_some().into())
    })
});

fn write_seeds(target: &Target) {
    let Some(dir) = std::env::var_os("FUZZ_SEEDS") else { return };
    for (number, seed) in (target.seeds)().into_iter().enumerate() {
        std::fs::write(Path::new(&dir).join(format!("seed-{number}")), seed).expect("a writable corpus");
    }
}

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    let mut rng = fastrand::Rng::with_seed(seed.into());
    match rng.bool().then(|| numbers::change_one(&data[..size], &mut rng)).flatten() {
        Some(changed) if changed.len() <= max_size => {
            data[..changed.len()].copy_from_slice(&changed);
            changed.len()
        }
        _ => libfuzzer_sys::fuzzer_mutate(data, size, max_size),
    }
});

libfuzzer_sys::fuzz_target!(init: write_seeds(&CHOSEN), |input: &[u8]| (CHOSEN.run)(input));
