use fastrand::Rng;

use super::host::*;
use crate::group::{Commit, Loader, Step};

/// Records of every kind and version that is written.
fn samples() -> Vec<(Vec<u8>, Vec<u8>)> {
    let mut host = Host::new(|_| {});
    host.commit(host.commit_of("a", 0, 1)).unwrap();
    host.commit(Commit { retention_ms: Some(5), ..host.commit_of("a", 1, 2) }).unwrap();
    host.settle_alone(&plain_join(""));
    let classic = host.stored();
    host.beat(&first_beat("m", &["a", "b"])).unwrap();
    classic.into_iter().chain(host.stored()).collect()
}

#[test]
fn cut_padded_and_newer_records_are_refused() {
    let is_read = |key: &[u8], value: &[u8]| Loader::default().add(key, value, None).is_ok();
    for (key, value) in samples() {
        assert!(is_read(&key, &value));
        assert!((0..key.len()).all(|len| !is_read(&key[..len], &value)));
        assert!((0..value.len()).all(|len| !is_read(&key, &value[..len])));
        assert!(!is_read(&key, &[&value[..], &[0]].concat()));
        assert!(!is_read(&[&[0, 99], &key[2..]].concat(), &value));
        assert!(!is_read(&key, &[&[0, 5], &value[2..]].concat()));
    }
}

#[test]
fn records_with_a_changed_byte_never_cause_a_panic() {
    let (mut rng, samples, mut loaded) = (Rng::with_seed(1), samples(), 0);
    for _ in 0..3000 {
        let (mut records, mut loader, mut host) = (samples.clone(), Loader::default(), Host::new(|_| {}));
        let (_, value) = &mut records[rng.usize(..samples.len())];
        let at = rng.usize(..value.len());
        value[at] = rng.choice([0, 0x7f, 0x80, 0xff]).unwrap();
        if records.iter().all(|(key, value)| loader.add(key, value, None).is_ok()) {
            host.coordinator = loader.finish(host.config.clone(), &mut Step::default());
            host.set_topic("c", 1);
            host.beat(&first_beat("n", &["a"])).ok();
            host.pass(2 * REBALANCE_MS);
            loaded += 1;
        }
    }
    assert!(loaded > 100);
}
