//! Stands in for the broker: a coordinator, a clock, and a compacted log that is kept independently of both.

use std::collections::BTreeMap;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse, JoinGroupRequest, JoinGroupResponse,
    SyncGroupRequest,
};
use uuid::Uuid;

use crate::group::classic::Phase;
use crate::group::coordinator::Group;
use crate::group::step::{Transition, text};
use crate::group::stored::Key;
use crate::group::stored::codec::Writer;
use crate::group::*;

pub const GROUP: &str = "g";
pub const SESSION_MS: i32 = 10_000;
pub const REBALANCE_MS: i32 = 30_000;
pub const RETENTION_MS: i64 = 1_000_000;
pub const CLIENT: Client<'static> = Client { id: "client", host: "/host", version: 9, sight: None };

/// From a key to its place in the log and its value.
type Table = BTreeMap<Vec<u8>, (u64, Option<Vec<u8>>)>;

pub struct Host {
    pub config: Config,
    pub coordinator: Coordinator,
    pub now: i64,
    /// Each topic's id and partition count.
    pub topics: BTreeMap<String, (Uuid, i32)>,
    pub replies: BTreeMap<Ticket, Reply>,
    pub notes: Vec<String>,
    pub appended: u64,
    log: Table,
    pending: BTreeMap<i64, Table>,
    serial: u64,
}

impl Host {
    pub fn new(adjust: impl FnOnce(&mut Config)) -> Self {
        let mut config = Config {
            initial_rebalance_delay_ms: 0,
            session_timeouts_ms: 1000..=1_800_000,
            max_size: usize::MAX,
            consumer_session_timeout_ms: SESSION_MS,
            consumer_heartbeat_interval_ms: 1000,
            consumer_max_size: usize::MAX,
            assignors: vec![Assignor::Uniform, Assignor::Range],
            may_upgrade: true,
            may_downgrade: true,
            offset_metadata_max_bytes: 4096,
            offsets_retention_ms: RETENTION_MS,
            expiry_interval_ms: 50_000,
        };
        adjust(&mut config);
        let mut host = Self {
            coordinator: Loader::default().finish(config.clone(), &mut Step::default()),
            config,
            now: 0,
            topics: BTreeMap::new(),
            replies: BTreeMap::new(),
            notes: Vec::new(),
            appended: 0,
            log: Table::new(),
            pending: BTreeMap::new(),
            serial: 0,
        };
        host.set_topic("a", 4);
        host.set_topic("b", 3);
        host.pass(0);
        host
    }

    pub fn ticket(&mut self) -> Ticket {
        self.serial += 1;
        self.serial
    }

    pub fn run<T>(&mut self, work: impl FnOnce(&mut Coordinator, &mut Step) -> T) -> T {
        self.run_in(None, work)
    }

    fn run_in<T>(&mut self, producer: Option<i64>, work: impl FnOnce(&mut Coordinator, &mut Step) -> T) -> T {
        let random = u128::from(self.ticket()).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835);
        let mut step = Step { now: self.now, wall_ms: self.now, random, ..Step::default() };
        let outcome = work(&mut self.coordinator, &mut step);
        for (key, value) in step.records {
            self.appended += 1;
            if value.is_none() {
                self.pending.values_mut().for_each(|table| _ = table.remove(&key));
            }
            let table = producer.map_or(&mut self.log, |producer| self.pending.entry(producer).or_default());
            table.insert(key, (self.appended, value));
        }
        for (ticket, reply) in step.replies {
            assert!(self.replies.insert(ticket, reply).is_none(), "a ticket was answered twice");
        }
        self.notes.extend(step.notes);
        outcome
    }

    /// Lets time pass, with a tick at each deadline and at no other time.
    pub fn pass(&mut self, ms: impl Into<i64>) {
        let until = self.now + ms.into();
        while self.coordinator.next_deadline() <= until {
            self.now = self.now.max(self.coordinator.next_deadline());
            self.run(Coordinator::tick);
        }
        self.now = until;
    }

    /// No partitions deletes it.
    pub fn set_topic(&mut self, name: &str, partitions: i32) {
        let id = Uuid::from_u128(self.ticket().into());
        self.topics.entry(name.into()).or_insert((id, 0)).1 = partitions;
        self.topics.retain(|_, (_, partitions)| *partitions > 0);
        self.announce_topics();
    }

    fn announce_topics(&mut self) {
        let topics = self.topics.clone().into_iter().map(|(name, (id, partitions))| (name, id, partitions));
        self.run(|coordinator, step| coordinator.set_topics(step, topics, &[].into()));
    }

    pub fn restart(&mut self) {
        let tables = self.pending.iter().map(|(producer, table)| (Some(*producer), table)).chain([(None, &self.log)]);
        let records = tables.flat_map(|(producer, table)| table.iter().map(move |(key, row)| (row, key, producer)));
        let mut loader = Loader::default();
        for ((_, value), key, producer) in std::collections::BTreeSet::from_iter(records) {
            value.iter().for_each(|value| loader.add(key, value, producer).unwrap());
        }
        let config = self.config.clone();
        self.run(|coordinator, step| *coordinator = loader.finish(config, step));
        self.announce_topics();
    }

    pub fn stored(&self) -> BTreeMap<Vec<u8>, Vec<u8>> {
        self.log.iter().filter_map(|(key, (_, value))| Some((key.clone(), value.clone()?))).collect()
    }

    /// The log must hold exactly the live state, but for a classic group that is between generations.
    pub fn check_stored(&self) {
        let (coordinator, mut stored, mut step) = (&self.coordinator, self.stored(), Step::default());
        for (group, slot) in &coordinator.groups {
            let (config, catalog) = (&coordinator.config, &coordinator.catalog);
            let mut transition = Transition { step: &mut step, config, catalog, group, room: 0, wake: None };
            match &slot.group {
                Group::Consumer(consumer) => consumer.store(&mut transition),
                Group::Classic(classic) if classic.generation == 0 => _ = stored.remove(&Key::Classic.encode(group)),
                Group::Classic(classic) if matches!(classic.phase, Phase::Stable | Phase::Empty) => {
                    classic.store(&mut transition);
                }
                Group::Classic(_) => assert!(stored.remove(&Key::Classic.encode(group)).is_some()),
            }
        }
        let offsets = coordinator.offsets.committed().map(|(key, entry)| (key.encode(), entry.encode()));
        let live = step.records.into_iter().map(|(key, value)| (key, value.unwrap())).chain(offsets);
        assert_eq!(BTreeMap::from_iter(live), stored);
        assert_eq!(coordinator.offsets.pending().count(), self.pending.values().map(Table::len).sum::<usize>());
        let entries = coordinator.offsets.committed().chain(coordinator.offsets.pending());
        assert_eq!(coordinator.offsets.bytes(), entries.map(|(key, entry)| entry.weight(key)).sum::<usize>());
    }

    pub fn state(&self) -> Option<String> {
        self.coordinator.list().find(|row| &**row.group_id == GROUP).map(|row| row.group_state.to_string())
    }

    pub fn send_join(&mut self, version: i16, request: &JoinGroupRequest) -> Ticket {
        let ticket = self.ticket();
        self.run(|coordinator, step| coordinator.join(step, ticket, Client { version, ..CLIENT }, request));
        ticket
    }

    pub fn joined(&mut self, ticket: Ticket) -> Option<JoinGroupResponse> {
        let Reply::Join(response) = self.replies.remove(&ticket)? else { panic!("not a join") };
        Some(response)
    }

    pub fn send_sync(&mut self, request: &SyncGroupRequest) -> Ticket {
        let ticket = self.ticket();
        self.run(|coordinator, step| coordinator.sync(step, ticket, request));
        ticket
    }

    /// Makes a stable group of one classic member.
    pub fn settle_alone(&mut self, request: &JoinGroupRequest) -> JoinGroupResponse {
        let ticket = self.send_join(3, request);
        let joined = self.joined(ticket).unwrap();
        self.send_sync(&sync_request(&joined));
        assert_eq!(self.state().unwrap(), "Stable");
        joined
    }

    pub fn heartbeat(&mut self, joined: &JoinGroupResponse) -> Result<(), ResponseError> {
        self.run(|coordinator, step| coordinator.heartbeat(step, GROUP, member(joined)))
    }

    pub fn beat(&mut self, request: &ConsumerGroupHeartbeatRequest) -> Result<ConsumerGroupHeartbeatResponse, Denial> {
        self.run(|coordinator, step| coordinator.consumer_heartbeat(step, CLIENT, request))
    }

    pub fn commit(&mut self, commit: Commit<'_>) -> Result<(), ResponseError> {
        let producer = commit.transaction.map(|(producer, _)| producer);
        self.run_in(producer, |coordinator, step| coordinator.commit(step, commit)).into_iter().collect()
    }

    pub fn commit_of(&self, topic: &str, partition: i32, offset: i64) -> Commit<'static> {
        let committed = Committed { offset, leader_epoch: 0, metadata: String::new(), at_ms: self.now };
        let (by, offsets) = (Committer::NOBODY, vec![(topic.into(), partition, committed)]);
        Commit::new(GROUP, by, offsets)
    }

    pub fn end_transaction(&mut self, producer: i64, commit: bool) {
        for (key, row) in self.pending.remove(&producer).filter(|_| commit).unwrap_or_default() {
            let latest = self.log.entry(key).or_default();
            *latest = row.max(latest.clone());
        }
        self.coordinator.end_transaction(producer, commit);
    }

    pub fn offsets(&self) -> Vec<(&str, i64)> {
        self.coordinator.committed_of(GROUP).map(|(key, committed)| (&*key.topic, committed.offset)).collect()
    }
}

pub fn member(joined: &JoinGroupResponse) -> Committer<'_> {
    Committer { member_id: &joined.member_id, instance_id: None, generation: joined.generation_id }
}

pub fn subscription(topics: &[&str], owned: &embedded::Named) -> Bytes {
    let mut writer = Writer::plain(1);
    writer.count(topics.len());
    topics.iter().for_each(|topic| _ = writer.text(topic));
    writer.bytes(&[]).count(owned.len());
    owned.iter().for_each(|(topic, indexes)| _ = writer.text(topic).i32s(indexes.iter().copied()));
    writer.finish().into()
}

pub fn join_request(member_id: &str, metadata: Bytes) -> JoinGroupRequest {
    JoinGroupRequest::default()
        .with_group_id(text(GROUP).into())
        .with_member_id(text(member_id))
        .with_session_timeout_ms(SESSION_MS)
        .with_rebalance_timeout_ms(REBALANCE_MS)
        .with_protocol_type(text("consumer"))
        .with_protocols(vec![JoinGroupRequestProtocol::default().with_name(text("p")).with_metadata(metadata)])
}

/// For a consumer of the topic `a`.
pub fn plain_join(member_id: &str) -> JoinGroupRequest {
    join_request(member_id, subscription(&["a"], &Vec::new()))
}

pub fn sync_request(joined: &JoinGroupResponse) -> SyncGroupRequest {
    let request = SyncGroupRequest::default().with_group_id(text(GROUP).into());
    request.with_member_id(joined.member_id.clone()).with_generation_id(joined.generation_id)
}

pub fn bare_beat(member_id: &str, epoch: i32) -> ConsumerGroupHeartbeatRequest {
    let request = ConsumerGroupHeartbeatRequest::default().with_group_id(text(GROUP).into());
    request.with_member_id(text(member_id)).with_member_epoch(epoch)
}

pub fn first_beat(member_id: &str, topics: &[&str]) -> ConsumerGroupHeartbeatRequest {
    bare_beat(member_id, 0)
        .with_rebalance_timeout_ms(REBALANCE_MS)
        .with_subscribed_topic_names(Some(topics.iter().map(|topic| text(topic).into()).collect()))
        .with_topic_partitions(Some(Vec::new()))
}
