//! Each timer fires when it should, and not before.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;

use super::host::*;
use crate::group::step::text;
use crate::group::{Committer, Reply};

#[test]
fn a_new_group_waits_while_members_arrive_but_not_beyond_the_rebalance_timeout() {
    let mut host = Host::new(|config| config.initial_rebalance_delay_ms = 3000);
    let first = host.send_join(3, &plain_join(""));
    for _ in 0..REBALANCE_MS / 2000 {
        assert!(host.joined(first).is_none());
        host.send_join(3, &plain_join(""));
        host.pass(2000);
    }
    assert_eq!(host.joined(first).unwrap().members.len(), 16);
}

#[test]
fn heartbeats_keep_a_session_alive_and_write_nothing() {
    let mut host = Host::new(|_| {});
    let joined = host.settle_alone(&plain_join(""));
    let appended = host.appended;
    for _ in 0..10 {
        host.pass(SESSION_MS - 1);
        assert_eq!(host.heartbeat(&joined), Ok(()));
    }
    assert_eq!(host.appended, appended);
    host.pass(SESSION_MS);
    assert_eq!(host.heartbeat(&joined), Err(ResponseError::UnknownMemberId));
}

#[test]
fn a_member_that_does_not_rejoin_is_dropped_while_a_parked_one_outlives_its_session() {
    let mut host = Host::new(|_| {});
    let idler = host.settle_alone(&plain_join(""));
    let newcomer = host.send_join(3, &plain_join(""));
    for _ in 0..REBALANCE_MS / 5000 {
        assert!(host.joined(newcomer).is_none());
        assert_eq!(host.heartbeat(&idler), Err(ResponseError::RebalanceInProgress));
        host.pass(5000);
    }
    assert_eq!(host.joined(newcomer).unwrap().members.len(), 1);
    assert_eq!(host.heartbeat(&idler), Err(ResponseError::UnknownMemberId));
}

#[test]
fn an_unused_id_holds_up_a_rebalance_for_one_session() {
    let mut host = Host::new(|_| {});
    let leader = host.settle_alone(&plain_join(""));
    host.send_join(9, &plain_join(""));
    let rejoin = host.send_join(9, &plain_join(&leader.member_id));
    host.pass(SESSION_MS - 1);
    assert!(host.joined(rejoin).is_none());
    host.pass(1);
    assert_eq!(host.joined(rejoin).unwrap().generation_id, 2);
}

#[test]
fn a_leader_that_never_assigns_is_dropped() {
    let mut host = Host::new(|config| config.initial_rebalance_delay_ms = 1);
    let tickets = [(); 2].map(|()| host.send_join(3, &plain_join("")));
    host.pass(2);
    let [leader, follower] = tickets.map(|ticket| host.joined(ticket).unwrap());
    let sync = host.send_sync(&sync_request(&follower));
    for _ in 0..REBALANCE_MS / 5000 {
        assert_eq!(host.heartbeat(&leader), Ok(()));
        host.pass(5000);
    }
    assert!(
        matches!(&host.replies[&sync], Reply::Sync(it) if it.error_code == ResponseError::RebalanceInProgress.code())
    );
    assert_eq!(host.heartbeat(&leader), Err(ResponseError::UnknownMemberId));
}

#[test]
fn a_restart_between_join_and_sync_does_not_fence_a_static_member() {
    let mut host = Host::new(|_| {});
    let request = plain_join("").with_group_instance_id(Some(text("i")));
    host.settle_alone(&request);
    host.send_join(3, &plain_join(""));
    let ticket = host.send_join(9, &request);
    let returned = host.joined(ticket).unwrap();
    host.restart();
    let who = Committer { instance_id: Some("i"), ..member(&returned) };
    assert_eq!(host.run(|groups, step| groups.heartbeat(step, GROUP, who)), Err(ResponseError::RebalanceInProgress));
}

#[test]
fn a_restart_does_not_bring_back_a_member_that_left() {
    let mut host = Host::new(|config| config.initial_rebalance_delay_ms = 1);
    let tickets = [(); 2].map(|()| host.send_join(3, &plain_join("")));
    host.pass(2);
    let [leader, follower] = tickets.map(|ticket| host.joined(ticket).unwrap());
    host.send_sync(&sync_request(&leader));
    host.run(|groups, step| groups.leave(step, GROUP, &[(&*leader.member_id, None)])).unwrap();
    host.restart();
    assert_eq!(host.heartbeat(&follower), Err(ResponseError::RebalanceInProgress));
    let rejoin = host.send_join(3, &plain_join(&follower.member_id));
    assert_eq!(host.joined(rejoin).unwrap().members.len(), 1);
}

#[test]
fn a_member_that_keeps_revoked_partitions_is_fenced_even_across_a_restart() {
    let mut host = Host::new(|_| {});
    let slow = host.beat(&first_beat("slow", &["a"])).unwrap().member_epoch;
    let other = host.beat(&first_beat("other", &["a"])).unwrap().member_epoch;
    host.beat(&bare_beat("slow", slow)).unwrap();
    host.restart();
    for _ in 0..REBALANCE_MS / 5000 {
        assert_eq!(host.beat(&bare_beat("slow", slow)).unwrap().member_epoch, slow);
        let told = host.beat(&bare_beat("other", other)).unwrap().assignment;
        assert!(told.is_none_or(|told| told.topic_partitions.is_empty()));
        host.pass(5000);
    }
    assert_eq!(host.beat(&bare_beat("slow", slow)).unwrap_err().code, ResponseError::UnknownMemberId);
    let assignment = host.beat(&bare_beat("other", other)).unwrap().assignment.unwrap();
    assert_eq!(assignment.topic_partitions[0].partitions, [0, 1, 2, 3]);
}

#[test]
fn an_assignment_is_repeated_until_it_is_confirmed() {
    let mut host = Host::new(|_| {});
    let joined = host.beat(&first_beat("m", &["a"])).unwrap();
    let bare = bare_beat("m", joined.member_epoch);
    let count_reminders = |host: &mut Host| {
        let beats = (0..4).map(|_| {
            host.pass(SESSION_MS / 2);
            host.beat(&bare).unwrap().assignment
        });
        beats.filter(|told| *told == joined.assignment).count()
    };
    assert_eq!(count_reminders(&mut host), 2);
    let owned = TopicPartitions::default().with_topic_id(host.topics["a"].0).with_partitions(vec![0, 1, 2, 3]);
    host.beat(&bare.clone().with_topic_partitions(Some(vec![owned]))).unwrap();
    assert_eq!(count_reminders(&mut host), 0);
}

#[test]
fn a_crowd_joining_a_large_group_shares_a_few_assignments() {
    let mut host = Host::new(|_| {});
    host.set_topic("a", 5000);
    let epochs =
        Vec::from_iter((0..50).map(|n| host.beat(&first_beat(&format!("m{n}"), &["a"])).unwrap().member_epoch));
    assert_eq!((epochs[49], host.state().unwrap()), (epochs[0], "Assigning".into()));
    host.pass(1000);
    assert_eq!(host.beat(&bare_beat("m49", epochs[49])).unwrap().member_epoch, epochs[0] + 49);
}

#[test]
fn a_group_without_members_needs_no_tick_but_the_one_for_expiry() {
    let mut host = Host::new(|config| config.expiry_interval_ms = RETENTION_MS);
    host.settle_alone(&plain_join(""));
    host.pass(REBALANCE_MS + 1);
    assert_eq!((host.state().unwrap(), host.coordinator.next_deadline()), ("Empty".into(), RETENTION_MS));
}
