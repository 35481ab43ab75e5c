//! What is too large is refused, and leaves the group as it was.

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;

use super::host::*;
use crate::group::step::text;
use crate::group::{Commit, Reply, limits};

const FULL: ResponseError = ResponseError::GroupMaxSizeReached;

fn join_code(host: &mut Host, request: &kafka_protocol::messages::JoinGroupRequest) -> Option<ResponseError> {
    let ticket = host.send_join(3, request);
    host.joined(ticket).and_then(|joined| ResponseError::try_from_code(joined.error_code))
}

#[test]
fn groups_of_either_kind_stop_at_their_size() {
    let mut host = Host::new(|config| config.max_size = 1);
    let joined = host.settle_alone(&plain_join(""));
    assert_eq!((join_code(&mut host, &plain_join("")), host.heartbeat(&joined)), (Some(FULL), Ok(())));

    let mut host = Host::new(|config| config.consumer_max_size = 1);
    host.beat(&first_beat("one", &["a"])).unwrap();
    assert_eq!(host.beat(&first_beat("two", &["a"])).unwrap_err().code, FULL);
    assert_eq!((join_code(&mut host, &plain_join("")), host.state().unwrap()), (Some(FULL), "Stable".into()));
}

#[test]
fn metadata_is_bounded_for_a_group_and_for_all() {
    let mut host = Host::new(|config| config.initial_rebalance_delay_ms = 1000);
    let large = join_request("", Bytes::from(vec![0; limits::GROUP_BYTES * 2 / 3]));
    assert_eq!([join_code(&mut host, &large), join_code(&mut host, &large)], [None, Some(FULL)]);
    let mut elsewhere = |n| join_code(&mut host, &large.clone().with_group_id(text(&format!("g{n}")).into()));
    assert_eq!((1..100).find(|n| elsewhere(*n) == Some(FULL)), Some(31));
    host.pass(10 * REBALANCE_MS);
    assert_eq!(join_code(&mut host, &large), None);
}

#[test]
fn an_assignment_that_does_not_fit_is_refused() {
    let mut host = Host::new(|_| {});
    let ticket = host.send_join(3, &plain_join(""));
    let joined = host.joined(ticket).unwrap();
    let row = SyncGroupRequestAssignment::default().with_assignment(vec![0; limits::GROUP_BYTES + 1].into());
    let ticket = host.send_sync(&sync_request(&joined).with_assignments(vec![row]));
    assert!(matches!(&host.replies[&ticket], Reply::Sync(synced) if synced.error_code == -1));
    assert_eq!(host.state().unwrap(), "PreparingRebalance");
}

#[test]
fn names_that_no_record_could_hold_are_refused() {
    let (mut host, long) = (Host::new(|_| {}), "x".repeat(40_000));
    let invalid = Some(ResponseError::InvalidRequest);
    assert_eq!(join_code(&mut host, &plain_join("").with_protocol_type(text(&long))), invalid);
    assert_eq!(join_code(&mut host, &plain_join("").with_group_instance_id(Some(text(&long)))), invalid);
    assert_eq!(host.beat(&first_beat(&long, &["a"])).err().map(|denial| denial.code), invalid);
    assert_eq!(host.commit(Commit { group: &long, ..host.commit_of("a", 0, 1) }), Err(ResponseError::InvalidGroupId));
    assert_eq!((host.coordinator.list().count(), host.appended), (0, 0));
}

#[test]
fn regular_expressions_match_whole_names_and_are_bounded() {
    let assigned = |regex: &str| {
        let mut host = Host::new(|_| {});
        ["a.b", "axb"].into_iter().for_each(|name| host.set_topic(name, 1));
        let response = host.beat(&first_beat("m", &[]).with_subscribed_topic_regex(Some(text(regex))));
        response.map(|response| response.assignment.unwrap().topic_partitions.len()).map_err(|denial| denial.code)
    };
    assert_eq!(["a|b", "a.b", r"\Qa.b\E", r"a\.b", "(?i)A.*"].map(assigned), [2, 2, 1, 1, 3].map(Ok));
    for regex in
        ["a)(b", "\\", "(a{1000}){1000}", &"a".repeat(5000), &format!("{}{}", "(".repeat(900), ")".repeat(900))]
    {
        assert_eq!(assigned(regex), Err(ResponseError::InvalidRegularExpression));
    }
}

#[test]
fn a_regular_expression_has_few_capturing_groups() {
    let outcome = |regex: String| {
        let request = first_beat("m", &[]).with_subscribed_topic_regex(Some(text(&regex)));
        Host::new(|_| {}).beat(&request).err().map(|denial| denial.code)
    };
    let refused = Some(ResponseError::InvalidRegularExpression);
    assert_eq!(["()".repeat(16), "(?:a)".repeat(100), "()".repeat(17)].map(outcome), [None, None, refused]);
}

#[test]
fn a_consumer_group_does_not_unpack_a_huge_classic_subscription() {
    let mut host = Host::new(|_| {});
    host.beat(&first_beat("m", &["a"])).unwrap();
    let many = join_request("", subscription(&vec![""; 300_000], &Vec::new()));
    assert_eq!(join_code(&mut host, &many), Some(ResponseError::InconsistentGroupProtocol));
    assert_eq!(join_code(&mut host, &join_request("", vec![0; limits::GROUP_BYTES + 1].into())), Some(FULL));
}

#[test]
fn the_migration_policy_can_keep_the_protocols_apart() {
    let apart = || Host::new(|config| (config.may_upgrade, config.may_downgrade) = (false, false));
    let mut host = apart();
    let joined = host.settle_alone(&plain_join(""));
    assert_eq!(host.beat(&first_beat("m", &["a"])).unwrap_err().code, ResponseError::GroupIdNotFound);
    assert_eq!(host.heartbeat(&joined), Ok(()));
    host.pass(SESSION_MS);
    host.beat(&first_beat("m", &["a"])).unwrap();
    assert_eq!(join_code(&mut host, &plain_join("")), Some(ResponseError::InconsistentGroupProtocol));
    host.check_stored();
}
