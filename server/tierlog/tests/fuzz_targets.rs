//! Runs the fuzz targets on their seeds and on seeded mutations of them, so that they keep up with the code.

#[path = "../../../fuzz/src/targets/mod.rs"]
mod targets;

use fastrand::Rng;
use targets::{TARGETS, numbers};

const MUTANTS_PER_TARGET: usize = 200;

fn mutated(seed: &[u8], rng: &mut Rng) -> Vec<u8> {
    if let Some(changed) = numbers::change_one(seed, rng).filter(|_| rng.bool()) {
        return changed;
    }
    let (mut bytes, at) = (seed.to_vec(), rng.usize(..seed.len()));
    match rng.u8(..4) {
        0 => bytes.truncate(at),
        1 => bytes[at] = 0xff,
        _ => bytes[at] ^= 1 << rng.u8(..8),
    }
    bytes
}

#[test]
fn no_target_panics_on_its_seeds_or_their_mutations() {
    for target in TARGETS {
        let (seeds, mut rng) = ((target.seeds)(), Rng::with_seed(1));
        let mutants: Vec<_> = seeds.iter().cycle().take(MUTANTS_PER_TARGET).map(|it| mutated(it, &mut rng)).collect();
        for input in seeds.iter().chain(&mutants) {
            let outcome = std::panic::catch_unwind(|| (target.run)(input));
            assert!(outcome.is_ok(), "{} failed on {}", target.name, input.escape_ascii());
        }
    }
}
