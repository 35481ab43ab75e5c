//! The rules of elections, the ISR, the high watermark and fencing, each by itself. The broker's simulation runs them
//! together.

use uuid::Uuid;

use crate::{Command, IsrChange, Leadership, Liveness, Metadata, NodeId, PartitionMeta, Position, Profile, Recovery};

const PARTITION: (Uuid, i32) = (Uuid::nil(), 0);
const MAX_LAG_MS: u64 = 1000;
const SESSION_MS: u64 = 1000;

/// One partition on the nodes 1 to 3, of which two must be in sync. Node 1 leads, and all are in the ISR.
struct Cluster(Metadata);

impl Cluster {
    fn new() -> Self {
        let mut cluster = Self::untouched();
        cluster.alter_isr(cluster.change(&[1, 2, 3]));
        cluster
    }

    fn untouched() -> Self {
        let mut cluster = Self(Metadata::new("c".into()));
        (1..=3).for_each(|node| cluster.start(node, Uuid::from_u128(node as u128), false));
        let (name, config) = ("t".into(), [(crate::MIN_ISR.into(), "2".into())].into());
        let (id, replicas) = (PARTITION.0, vec![vec![1, 2, 3]]);
        cluster.0.apply(Command::CreateTopic { name, id, partitions: 1, config, replicas, wanted_replicas: 0 });
        cluster
    }

    fn start(&mut self, node: NodeId, disk: Uuid, has_stopped_cleanly: bool) {
        let (incarnation, stopped_after) = (Uuid::new_v4(), has_stopped_cleanly.then(|| self.incarnation(node)));
        let profile = Profile { disk, incarnation, ..Profile::default() };
        self.0.apply(Command::Register { node, profile, stopped_after, seen_version: None, peer_key: None });
        self.0.apply(Command::Admit { node, incarnation, missing: Vec::new(), damaged: Vec::new() });
    }

    fn restart(&mut self, node: NodeId, has_stopped_cleanly: bool) {
        self.start(node, self.0.nodes[&node].profile.disk, has_stopped_cleanly);
    }

    fn incarnation(&self, node: NodeId) -> Uuid {
        self.0.nodes[&node].profile.incarnation
    }

    fn fencing(&self, node: NodeId, is_silent: bool) -> Command {
        Command::Fence { node, incarnation: self.incarnation(node), is_silent }
    }

    fn fence(&mut self, nodes: &[NodeId]) {
        nodes.iter().for_each(|&node| _ = self.0.apply(self.fencing(node, true)));
    }

    fn unfence(&mut self, node: NodeId) {
        self.0.apply(self.fencing(node, false));
    }

    fn partition(&self) -> &PartitionMeta {
        &self.0.topics["t"].partitions[0]
    }

    fn roles(&self) -> (Option<NodeId>, &[NodeId]) {
        (self.partition().leader, &self.partition().isr)
    }

    fn change(&self, isr: &[NodeId]) -> IsrChange {
        let joiners = isr.iter().filter(|node| !self.partition().isr.contains(node));
        let joiners = joiners.map(|&node| (node, self.incarnation(node))).collect();
        IsrChange { place: PARTITION, version: self.partition().version, isr: isr.into(), joiners, is_synced: false }
    }

    fn alter_isr(&mut self, change: IsrChange) {
        self.0.apply(Command::AlterIsr(vec![change]));
    }

    /// That of node 1, which has taken over a log that ends at `end`, and knows nothing of it to be committed.
    fn leadership(&self, end: i64) -> Leadership {
        let mut leadership = Leadership::new(1, PartitionMeta::default(), at(end), 0, 0);
        self.tell(&mut leadership);
        leadership
    }

    fn tell(&self, leadership: &mut Leadership) {
        leadership.update(self.partition(), self.0.min_isr(&self.0.topics["t"]), false);
    }

    fn report(&self, leadership: &mut Leadership, node: NodeId, position: Position, now_ms: u64) {
        leadership.note_follower(node, self.incarnation(node), position, now_ms);
    }

    fn proposal(&self, leadership: &mut Leadership, now_ms: u64) -> Option<IsrChange> {
        leadership.propose(PARTITION, &self.0, MAX_LAG_MS, now_ms)
    }
}

fn at(end: i64) -> Position {
    Position { end, synced: end, ..Position::default() }
}

#[test]
fn a_fenced_leader_is_succeeded_from_the_isr_in_a_later_epoch() {
    let mut cluster = Cluster::new();
    cluster.alter_isr(cluster.change(&[1, 3]));
    let epoch = cluster.partition().leader_epoch;
    cluster.fence(&[1]);
    assert_eq!((cluster.roles(), cluster.partition().leader_epoch), ((Some(3), &[3][..]), epoch + 1));
}

#[test]
fn only_a_replica_that_left_an_undersized_isr_may_lead_later() {
    let mut cluster = Cluster::new();
    cluster.fence(&[3, 2, 1]);
    cluster.unfence(3);
    assert_eq!(cluster.roles(), (None, &[][..]));
    cluster.unfence(2);
    assert_eq!(cluster.roles(), (Some(2), &[2][..]));
}

#[test]
fn an_eligible_replica_stays_so_through_a_clean_stop_only() {
    for (has_stopped_cleanly, leader) in [(true, Some(2)), (false, None)] {
        let mut cluster = Cluster::new();
        cluster.fence(&[3, 2, 1]);
        cluster.restart(2, has_stopped_cleanly);
        assert_eq!(cluster.partition().leader, leader);
    }
}

#[test]
fn a_crash_casts_no_doubt_once_the_leader_has_seen_all_replicas_sync() {
    let mut cluster = Cluster::new();
    let mut leadership = cluster.leadership(10);
    let tell = |cluster: &Cluster, leadership: &mut Leadership, syncs| {
        leadership.update(cluster.partition(), cluster.0.min_isr(&cluster.0.topics["t"]), syncs);
    };
    tell(&cluster, &mut leadership, true);
    cluster.report(&mut leadership, 2, at(10), 0);
    cluster.report(&mut leadership, 3, Position { synced: 9, ..at(10) }, 0);
    assert_eq!((cluster.proposal(&mut leadership, 0), leadership.high_watermark()), (None, 9));
    cluster.report(&mut leadership, 3, at(10), 0);
    cluster.alter_isr(cluster.proposal(&mut leadership, 0).unwrap());

    // With `flush.policy=never` too, until the controller has heard of that.
    tell(&cluster, &mut leadership, false);
    leadership.note_own(20, 20);
    [2, 3].into_iter().for_each(|node| cluster.report(&mut leadership, node, Position { synced: 10, ..at(20) }, 0));
    assert_eq!((cluster.proposal(&mut leadership, 0).unwrap().is_synced, leadership.high_watermark()), (false, 10));

    cluster.fence(&[3, 2, 1]);
    cluster.restart(2, false);
    assert_eq!(cluster.partition().leader, Some(2));
}

#[test]
fn a_follower_that_copies_and_does_not_sync_leaves_the_isr() {
    let cluster = Cluster::new();
    let mut leadership = cluster.leadership(0);
    leadership.update(cluster.partition(), cluster.0.min_isr(&cluster.0.topics["t"]), true);
    for end in 1..=20 {
        leadership.note_sync(end);
        // A little behind, as under a steady load.
        cluster.report(&mut leadership, 2, Position { synced: end - 2, ..at(end) }, 100 * end as u64);
        cluster.report(&mut leadership, 3, Position { synced: 0, ..at(end) }, 100 * end as u64);
    }
    assert_eq!(cluster.proposal(&mut leadership, 2000).unwrap().isr, [1, 2]);
}

#[test]
fn after_crashes_an_election_is_clean_once_all_that_kept_their_disks_are_back() {
    let mut cluster = Cluster::new();
    cluster.fence(&[3, 2, 1]);
    cluster.restart(2, false);
    assert_eq!(cluster.partition().recovery_is_unclean(&cluster.0), Some(true));
    cluster.start(1, Uuid::new_v4(), false);
    assert_eq!(cluster.partition().recovery_is_unclean(&cluster.0), Some(false));
    assert_eq!((&cluster.partition().doubted[..], cluster.partition().has_lost_copy), (&[2][..], true));
}

#[test]
fn shorter_logs_still_count_if_the_longest_is_lost_before_they_catch_up() {
    let mut cluster = Cluster::new();
    cluster.fence(&[3, 2, 1]);
    [1, 2].into_iter().for_each(|node| cluster.restart(node, false));
    let (version, incarnation) = (cluster.partition().version, cluster.incarnation(1));
    let recovery = Recovery { place: PARTITION, version, node: 1, incarnation, is_unclean: false };
    cluster.0.apply(Command::Recover(vec![recovery]));
    assert_eq!(cluster.roles(), (Some(1), &[1][..]));
    cluster.start(1, Uuid::new_v4(), false);
    assert_eq!(cluster.partition().recovery_is_unclean(&cluster.0), Some(false));
}

#[test]
fn a_new_partition_counts_on_no_replica_that_has_not_reported() {
    let mut cluster = Cluster::untouched();
    let mut leadership = cluster.leadership(0);
    cluster.report(&mut leadership, 2, at(0), 0);
    assert_eq!(cluster.proposal(&mut leadership, 0), None);
    cluster.report(&mut leadership, 3, at(0), 0);
    assert_eq!(cluster.proposal(&mut leadership, 0).unwrap().isr, [1, 2, 3]);

    cluster.fence(&[2, 3]);
    cluster.alter_isr(cluster.change(&[1]));
    assert!(cluster.partition().is_untouched);
}

#[test]
fn a_dead_process_s_late_registration_does_not_displace_its_successor() {
    let mut cluster = Cluster::new();
    let profile = Profile { incarnation: Uuid::new_v4(), ..cluster.0.nodes[&2].profile.clone() };
    let register = |version| {
        let (profile, seen_version) = (profile.clone(), Some(version));
        Command::Register { node: 2, profile, stopped_after: None, seen_version, peer_key: None }
    };
    let late = register(cluster.0.version);
    cluster.restart(2, false);
    cluster.0.apply(late);
    assert_ne!(cluster.incarnation(2), profile.incarnation);
    cluster.0.apply(register(cluster.0.version));
    assert_eq!(cluster.incarnation(2), profile.incarnation);
}

#[test]
fn an_isr_change_holds_for_one_version_and_for_the_process_that_caught_up() {
    let mut cluster = Cluster::new();
    let late = cluster.change(&[1, 3]);
    cluster.alter_isr(cluster.change(&[1, 2]));
    cluster.alter_isr(late);
    assert_eq!(cluster.partition().isr, [1, 2]);

    let joining = cluster.change(&[1, 2, 3]);
    cluster.restart(3, false);
    cluster.alter_isr(IsrChange { version: cluster.partition().version, ..joining });
    assert_eq!(cluster.partition().isr, [1, 2]);
    cluster.alter_isr(cluster.change(&[1, 2, 3]));
    assert_eq!(cluster.partition().isr, [1, 2, 3]);
}

#[test]
fn a_move_drops_a_replica_only_once_its_successor_is_in_sync() {
    let mut cluster = Cluster::new();
    cluster.start(4, Uuid::new_v4(), false);
    cluster.0.apply(Command::Reassign(vec![(PARTITION, Some(vec![4, 2, 3]))]));
    assert_eq!((&cluster.partition().replicas[..], cluster.partition().leader), (&[4, 2, 3, 1][..], Some(1)));
    cluster.alter_isr(cluster.change(&[1, 2, 3, 4]));
    assert_eq!((&cluster.partition().replicas[..], cluster.partition().leader), (&[4, 2, 3][..], Some(4)));
}

#[test]
fn dropping_a_replica_begins_a_leader_epoch() {
    let mut cluster = Cluster::new();
    let mut epochs_begun = |target: Option<&[NodeId]>| {
        let before = cluster.partition().leader_epoch;
        cluster.0.apply(Command::Reassign(vec![(PARTITION, target.map(Vec::from))]));
        assert_eq!(cluster.partition().leader, Some(1));
        cluster.partition().leader_epoch - before
    };
    // Node 3 goes, is added again, and goes again when that is cancelled.
    assert_eq!([epochs_begun(Some(&[1, 2])), epochs_begun(Some(&[1, 2, 3])), epochs_begun(None)], [1, 0, 1]);
}

#[test]
fn the_high_watermark_waits_for_a_lagging_follower_until_the_controller_has_removed_it() {
    let mut cluster = Cluster::new();
    let mut leadership = cluster.leadership(0);
    leadership.note_own(10, 0);
    cluster.report(&mut leadership, 2, at(10), 0);
    cluster.report(&mut leadership, 3, at(4), 0);
    assert_eq!(cluster.proposal(&mut leadership, MAX_LAG_MS), None);
    let shrink = cluster.proposal(&mut leadership, MAX_LAG_MS + 1).unwrap();
    assert_eq!((&shrink.isr[..], leadership.high_watermark()), (&[1, 2][..], 4));
    cluster.alter_isr(shrink);
    cluster.tell(&mut leadership);
    assert_eq!(leadership.high_watermark(), 10);
}

#[test]
fn the_high_watermark_stands_still_below_the_minimum_isr() {
    let mut cluster = Cluster::new();
    cluster.fence(&[2, 3]);
    cluster.alter_isr(cluster.change(&[1]));
    let mut leadership = cluster.leadership(0);
    leadership.note_sync(10);
    assert_eq!((leadership.high_watermark(), leadership.shortfall()), (0, Some((1, 2))));
}

#[test]
fn a_follower_joins_with_all_that_may_be_uploaded_synced_and_counts_from_its_proposal_on() {
    let mut cluster = Cluster::new();
    cluster.alter_isr(cluster.change(&[1, 2]));
    let mut leadership = cluster.leadership(10);
    assert!(leadership.high_watermark() < 10);
    cluster.report(&mut leadership, 2, at(10), 0);
    assert_eq!(leadership.high_watermark(), 10);
    cluster.report(&mut leadership, 3, Position { synced: 9, ..at(10) }, 0);
    assert_eq!(cluster.proposal(&mut leadership, 0), None);
    cluster.report(&mut leadership, 3, at(10), 0);
    assert_eq!(cluster.proposal(&mut leadership, 0).unwrap().isr, [1, 2, 3]);

    leadership.note_own(20, 0);
    cluster.report(&mut leadership, 2, at(20), 10 * MAX_LAG_MS);
    cluster.proposal(&mut leadership, 10 * MAX_LAG_MS);
    assert_eq!(leadership.high_watermark(), 10);
}

#[test]
fn a_report_of_another_process_does_not_count_for_a_member_of_the_isr() {
    let cluster = Cluster::new();
    let mut leadership = cluster.leadership(10);
    cluster.report(&mut leadership, 2, at(10), 0);
    cluster.report(&mut leadership, 3, at(4), 0);
    leadership.note_follower(3, Uuid::new_v4(), at(10), 0);
    assert_eq!(leadership.high_watermark(), 4);
}

#[test]
fn a_node_is_fenced_after_a_session_without_a_heartbeat_and_let_back_in_with_one() {
    let mut cluster = Cluster::new();
    let mut liveness = Liveness::new(1, None, SESSION_MS, 0);
    for now_ms in (0..=SESSION_MS).step_by(100) {
        liveness.hear(2, cluster.incarnation(2), now_ms);
        liveness.hear(3, Uuid::new_v4(), now_ms);
        let expected = Vec::from_iter((now_ms == SESSION_MS).then(|| cluster.fencing(3, true)));
        assert_eq!(liveness.verdicts(&cluster.0, now_ms), expected);
    }
    cluster.fence(&[3]);
    liveness.hear(3, cluster.incarnation(3), SESSION_MS);
    assert_eq!(liveness.verdicts(&cluster.0, SESSION_MS), [cluster.fencing(3, false)]);
}

#[test]
fn a_controller_that_was_paused_itself_fences_nobody() {
    let (cluster, mut liveness) = (Cluster::new(), Liveness::new(1, None, SESSION_MS, 0));
    assert_eq!([0, 10 * SESSION_MS].map(|now_ms| liveness.verdicts(&cluster.0, now_ms)), [[], []]);
}
