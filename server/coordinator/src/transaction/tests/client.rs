//! A simulated producer. It repeats its request until it is answered, as real ones do.

use fastrand::Rng;

use crate::transaction::{Event, Partitions, Producer, Refused};

pub const TOPIC: &str = "t";
pub const PARTITIONS: usize = 3;

#[derive(Debug, Clone)]
pub enum Request {
    Event(Event),
    /// The one record that transaction `number` has for the partition.
    Write {
        producer: Producer,
        partition: i32,
        number: usize,
        adds: bool,
    },
}

/// What the clients know of one transaction.
#[derive(Debug, Default)]
pub struct Intent {
    pub partitions: Vec<i32>,
    pub asked_to_commit: bool,
    pub acknowledged_commit: bool,
}

pub struct Client {
    pub is_v2: bool,
    /// Counts its requests, so that it can tell an answer to an earlier one.
    pub turn: u64,
    pub request: Request,
    producer: Option<Producer>,
    number: usize,
    unwritten: Vec<i32>,
}

impl Client {
    pub fn new(is_v2: bool) -> Self {
        Self { is_v2, turn: 0, request: init(None), producer: None, number: 0, unwritten: Vec::new() }
    }

    pub fn restart(&mut self) {
        *self = Self { turn: self.turn + 1, ..Self::new(self.is_v2) };
    }

    /// Gives up on a write whose fate is unknown. Only a new epoch keeps it out of the next transaction.
    pub fn give_up(&mut self) {
        if let Request::Write { producer, .. } = self.request {
            self.turn += 1;
            self.request = match self.is_v2 {
                true => Request::Event(Event::End { producer, commit: false, bumps: true }),
                false => init(Some(producer)),
            };
        }
    }

    /// Returns whether a new transaction begins.
    pub fn hear(
        &mut self,
        answer: Result<Option<Producer>, Refused>,
        intents: &mut Vec<Intent>,
        rng: &mut Rng,
    ) -> bool {
        let holder = match (answer, &self.request) {
            (Err(Refused::Unfinished), _) => return false,
            (Err(_), Request::Event(Event::Init { .. })) => {
                self.restart();
                return false;
            }
            (Err(_), _) => {
                (self.turn, self.request) = (self.turn + 1, init(self.producer));
                return false;
            }
            (Ok(holder), _) => holder,
        };
        self.turn += 1;
        let begins = matches!(self.request, Request::Event(Event::Init { .. } | Event::End { .. }));
        if let Request::Event(Event::End { commit: true, .. }) = self.request {
            intents[self.number].acknowledged_commit = true;
        }
        if begins {
            (self.producer, self.number) = (holder, intents.len());
            self.unwritten = rng.clone().choose_multiple(0..PARTITIONS as i32, rng.usize(1..=PARTITIONS));
            intents.push(Intent { partitions: self.unwritten.clone(), ..Intent::default() });
        } else if let Request::Write { .. } = self.request {
            self.unwritten.pop();
        }
        let (producer, has_added) = (self.producer.unwrap(), matches!(self.request, Request::Event(Event::Add { .. })));
        self.request = match self.unwritten.last() {
            Some(&partition) if self.is_v2 || has_added => {
                Request::Write { producer, partition, number: self.number, adds: self.is_v2 }
            }
            Some(&partition) => Request::Event(add(producer, partition)),
            None => {
                let commit = rng.u8(..4) > 0;
                intents[self.number].asked_to_commit = commit;
                Request::Event(Event::End { producer, commit, bumps: self.is_v2 })
            }
        };
        begins
    }
}

pub fn add(producer: Producer, partition: i32) -> Event {
    Event::Add { producer, partitions: Partitions::from_iter([(TOPIC, partition)]) }
}

fn init(held: Option<Producer>) -> Request {
    Request::Event(Event::Init { timeout_ms: 400, held })
}
