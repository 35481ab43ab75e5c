use std::collections::BTreeSet;
use std::path::Path;

use super::*;
use crate::catalogue::{FAMILIES, all};
use crate::{Dynamic, Scope};

#[test]
fn the_manual_names_every_setting_and_gives_its_default() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/configuration.md");
    let manual = std::fs::read_to_string(path).unwrap();
    let (used, unused) = manual.split_once("## Accepted without effect").unwrap();
    for setting in all(Scope::Topic).chain(all(Scope::Broker)) {
        let name = format!("`{}`", setting.name);
        let mut lines = if setting.effective { used } else { unused }.lines().filter(|line| line.contains(&name));
        match setting.default.filter(|_| setting.effective) {
            Some(default) => assert!(lines.any(|line| line.contains(&format!("| `{default}`"))), "{name}: {default}"),
            None => assert!(lines.next().is_some(), "{name} is missing"),
        }
    }
    for family in FAMILIES {
        assert!(unused.contains(&format!("`{}*`", family.name)), "{} is missing", family.name);
    }
}

#[test]
fn defaults_pass_their_own_checks() {
    for setting in all(Scope::Topic).chain(all(Scope::Broker)) {
        if let Some(default) = setting.default {
            assert_eq!(setting.check(default).as_deref(), Ok(default), "{}", setting.name);
        }
    }
}

#[test]
fn any_value_is_refused_or_usable() {
    let values = [
        "",
        "x",
        "true",
        "0",
        "1",
        "-1",
        "-2",
        "0.5",
        "NaN",
        "32768",
        "2147483647",
        "-2147483648",
        "4294967296",
        "9223372036854775807",
        "-9223372036854775808",
        ",",
        ":",
        "[:1",
        "é\u{1b}\n",
    ];
    let (defaults, dynamic) = (Settings::default(), Dynamic::default());
    let mut outcomes = BTreeSet::new();
    for value in values {
        for setting in all(Scope::Broker).filter(|setting| setting.effective) {
            let loaded = load(&Sources { flags: owned(&[(setting.name, value)]), ..Sources::default() });
            outcomes.insert(loaded.is_ok());
            match loaded {
                Ok((settings, _)) => assert!(topic(&settings, &[]).segment_bytes >= 1024),
                Err(error) => assert!(!error.to_string().contains(char::is_control), "{error}"),
            }
        }
        for setting in all(Scope::Topic) {
            let config = topic(&defaults, &[(setting.name, value)]);
            if setting.check(value).is_err() {
                assert_eq!(config, topic(&defaults, &[]));
                assert_refused(defaults.check_topic(&dynamic, &owned(&[(setting.name, value)])), setting.name);
            }
        }
    }
    assert_eq!(outcomes.len(), 2);
}
