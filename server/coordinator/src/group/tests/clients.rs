//! Model consumers, which follow their protocol as the Java client does.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse, JoinGroupRequest, JoinGroupResponse,
    SyncGroupRequest,
};

use super::host::{Host, bare_beat, first_beat, join_request, subscription, sync_request};
use crate::group::Reply;
use crate::group::consumer::{Partitions, by_topic};
use crate::group::embedded::{Assignment, Named, Subscription};
use crate::group::step::text;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Eager,
    Cooperative,
    /// KIP-848.
    Modern,
}

#[derive(Debug, Clone)]
pub enum Request {
    Join(JoinGroupRequest),
    Sync(SyncGroupRequest),
    Heartbeat { member_id: String, instance_id: Option<String>, generation: i32 },
    Leave(String),
    Beat(ConsumerGroupHeartbeatRequest),
}

#[derive(Debug)]
pub enum Response {
    Parked(Reply),
    Plain(Result<(), ResponseError>),
    Beat(Result<ConsumerGroupHeartbeatResponse, ResponseError>),
}

#[derive(Debug)]
enum Stage {
    Joining,
    Syncing(Box<JoinGroupResponse>),
    Running,
}

#[derive(Debug)]
pub struct Consumer {
    pub kind: Kind,
    pub topics: &'static [&'static str],
    pub instance_id: Option<String>,
    pub member_id: String,
    /// What it works on, and the generation or epoch that it would commit under.
    pub owned: Partitions,
    pub generation: i32,
    stage: Stage,
    sends_everything: bool,
    has_unreported_change: bool,
}

fn named(host: &Host, partitions: &Partitions) -> Named {
    let name = |id| host.coordinator.catalog.name_of(id).map(String::from);
    by_topic(partitions).into_iter().filter_map(|(id, indexes)| Some((name(id)?, indexes))).collect()
}

fn resolved(host: &Host, named: &Named) -> Partitions {
    let find = |topic, index| Some((host.coordinator.catalog.find(topic, index)?, index));
    named.iter().flat_map(|(topic, indexes)| indexes.iter().filter_map(move |index| find(topic, *index))).collect()
}

pub fn partitions_of(host: &Host, topics: &[impl AsRef<str>]) -> Partitions {
    let topics = topics.iter().filter_map(|name| host.topics.get(name.as_ref()));
    topics.flat_map(|(id, count)| (0..*count).map(|index| (*id, index))).collect()
}

/// Deals the partitions round, and holds back any that another member still claims.
fn assign(host: &Host, joined: &JoinGroupResponse) -> Vec<SyncGroupRequestAssignment> {
    let subscriptions = Vec::from_iter(joined.members.iter().map(|row| Subscription::decode(&row.metadata).unwrap()));
    let claims = Vec::from_iter(subscriptions.iter().map(|subscription| resolved(host, &subscription.owned)));
    let mut takers: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    for (member, subscription) in subscriptions.iter().enumerate() {
        partitions_of(host, &subscription.topics).into_iter().for_each(|at| takers.entry(at).or_default().push(member));
    }
    let mut shares = vec![BTreeSet::new(); claims.len()];
    for (partition, takers) in takers {
        let taker = takers[partition.1 as usize % takers.len()];
        if (0..claims.len()).all(|member| member == taker || !claims[member].contains(&partition)) {
            shares[taker].insert(partition);
        }
    }
    let rows = joined.members.iter().zip(shares).map(|(member, share)| {
        let row = SyncGroupRequestAssignment::default().with_member_id(member.member_id.clone());
        row.with_assignment(Assignment::encode(1, &named(host, &share)))
    });
    rows.collect()
}

impl Consumer {
    pub fn new(kind: Kind, topics: &'static [&'static str], instance_id: Option<String>, serial: u64) -> Self {
        let member_id = if kind == Kind::Modern { format!("m{serial}") } else { String::new() };
        let (owned, stage) = (Partitions::new(), Stage::Joining);
        let (sends_everything, has_unreported_change) = (true, false);
        Self {
            kind,
            topics,
            instance_id,
            member_id,
            owned,
            generation: 0,
            stage,
            sends_everything,
            has_unreported_change,
        }
    }

    /// Whether it only sends heartbeats, at leisure.
    pub fn is_at_rest(&self) -> bool {
        matches!(self.stage, Stage::Running) && !self.has_unreported_change
    }

    pub fn next_request(&mut self, host: &Host) -> Request {
        let instance = self.instance_id.as_deref().map(text);
        match &self.stage {
            _ if self.kind == Kind::Modern => Request::Beat(self.beat().with_instance_id(instance)),
            Stage::Joining => {
                let metadata = subscription(self.topics, &named(host, &self.owned));
                Request::Join(join_request(&self.member_id, metadata).with_group_instance_id(instance))
            }
            Stage::Syncing(joined) => Request::Sync(
                sync_request(joined).with_assignments(assign(host, joined)).with_group_instance_id(instance),
            ),
            Stage::Running => {
                let (member_id, instance_id) = (self.member_id.clone(), self.instance_id.clone());
                Request::Heartbeat { member_id, instance_id, generation: self.generation }
            }
        }
    }

    fn beat(&mut self) -> ConsumerGroupHeartbeatRequest {
        let is_full = std::mem::take(&mut self.sends_everything);
        let reports = std::mem::take(&mut self.has_unreported_change) || is_full;
        let row = |(id, indexes)| TopicPartitions::default().with_topic_id(id).with_partitions(indexes);
        let request = match self.topics {
            _ if !is_full => bare_beat(&self.member_id, 0),
            ["a", "b"] => first_beat(&self.member_id, &[]).with_subscribed_topic_regex(Some(text("[ab]"))),
            topics => first_beat(&self.member_id, topics),
        };
        let owned = reports.then(|| by_topic(&self.owned).into_iter().map(row).collect());
        request.with_member_epoch(self.generation).with_topic_partitions(owned)
    }

    /// What it sends as it shuts down.
    pub fn farewell(&self) -> Option<Request> {
        let instance = self.instance_id.as_deref().map(text);
        match (self.kind, instance) {
            (Kind::Modern, None) => Some(Request::Beat(bare_beat(&self.member_id, -1))),
            (Kind::Modern, instance) => Some(Request::Beat(bare_beat(&self.member_id, -2).with_instance_id(instance))),
            (_, None) => Some(Request::Leave(self.member_id.clone())),
            (_, Some(_)) => None,
        }
    }

    pub fn rejoin(&mut self) {
        if self.kind == Kind::Eager {
            self.owned.clear();
        }
        if self.kind != Kind::Modern {
            self.stage = Stage::Joining;
        }
    }

    pub fn time_out(&mut self) {
        self.sends_everything = true;
        if matches!(self.stage, Stage::Syncing(_)) {
            self.rejoin();
        }
    }

    pub fn receive(&mut self, host: &Host, response: Response) {
        let outcome = |code| ResponseError::try_from_code(code).map_or(Ok(()), Err);
        let outcome = match response {
            Response::Plain(outcome) => outcome,
            Response::Parked(Reply::Join(joined)) => match outcome(joined.error_code) {
                Ok(()) => {
                    (self.member_id, self.stage) = (joined.member_id.to_string(), Stage::Syncing(joined.into()));
                    Ok(())
                }
                Err(ResponseError::MemberIdRequired) => return self.member_id = joined.member_id.to_string(),
                refused => refused,
            },
            Response::Parked(Reply::Sync(synced)) => outcome(synced.error_code).map(|()| {
                let Stage::Syncing(joined) = std::mem::replace(&mut self.stage, Stage::Running) else { return };
                let assigned = resolved(host, &Assignment::decode(&synced.assignment).unwrap().partitions);
                self.generation = joined.generation_id;
                if !std::mem::replace(&mut self.owned, assigned).is_subset(&self.owned) {
                    self.rejoin();
                }
            }),
            Response::Beat(outcome) => outcome.map(|response| {
                (self.generation, self.stage) = (response.member_epoch, Stage::Running);
                if let Some(assignment) = response.assignment {
                    let topics = assignment.topic_partitions.iter();
                    let owned = topics.flat_map(|row| row.partitions.iter().map(|at| (row.topic_id, *at))).collect();
                    self.has_unreported_change = self.owned != owned;
                    self.owned = owned;
                }
            }),
        };
        match outcome {
            Ok(()) => {}
            Err(ResponseError::RebalanceInProgress) => self.rejoin(),
            Err(code) => self.start_over(code),
        }
    }

    fn start_over(&mut self, code: ResponseError) {
        use ResponseError::*;
        let is_expected = matches!(
            code,
            IllegalGeneration
                | UnknownMemberId
                | FencedInstanceId
                | FencedMemberEpoch
                | UnreleasedInstanceId
                | GroupIdNotFound
        );
        assert!(is_expected, "{code:?} for {self:?}");
        if self.kind != Kind::Modern && code != IllegalGeneration {
            self.member_id.clear();
        }
        (self.owned, self.generation, self.stage, self.sends_everything) = (Partitions::new(), 0, Stage::Joining, true);
    }
}
