//! Who gets which partition. Both assignors give every partition of a subscribed topic to exactly one subscriber.

use std::collections::{BTreeMap, BTreeSet};

use uuid::Uuid;

use super::Partitions;
use crate::group::Assignor;

pub struct Applicant<'a> {
    pub instance_id: Option<&'a str>,
    pub topics: BTreeSet<Uuid>,
    pub previous: &'a Partitions,
}

/// One target for each applicant. `counts` has the partition count of every subscribed topic.
pub fn assign(assignor: Assignor, applicants: &[Applicant<'_>], counts: &BTreeMap<Uuid, i32>) -> Vec<Partitions> {
    match assignor {
        Assignor::Uniform => uniform(applicants, counts),
        Assignor::Range => range(applicants, counts),
    }
}

/// Cuts each topic into runs, so that topics of equal size and audience are cut alike and can be joined.
fn range(applicants: &[Applicant<'_>], counts: &BTreeMap<Uuid, i32>) -> Vec<Partitions> {
    let mut order: Vec<_> = (0..applicants.len()).collect();
    // Static members come first, by the id that outlives their restarts.
    order.sort_by_key(|member| (applicants[*member].instance_id.is_none(), applicants[*member].instance_id));
    let mut audiences: BTreeMap<Uuid, Vec<usize>> = BTreeMap::new();
    for member in order {
        applicants[member].topics.iter().for_each(|topic| audiences.entry(*topic).or_default().push(member));
    }
    let mut targets = vec![Partitions::new(); applicants.len()];
    for (topic, audience) in audiences {
        let (count, size) = (counts[&topic] as usize, audience.len());
        let mut partitions = (0..counts[&topic]).map(|index| (topic, index));
        for (rank, member) in audience.into_iter().enumerate() {
            targets[member].extend(partitions.by_ref().take(count / size + usize::from(rank < count % size)));
        }
    }
    targets
}

/// Members keep what they had, the rest goes to the least loaded, and then partitions move from the most loaded until
/// no chain of moves could even the loads further.
fn uniform(applicants: &[Applicant<'_>], counts: &BTreeMap<Uuid, i32>) -> Vec<Partitions> {
    let mut table = Table::new(applicants);
    let mut kept = Partitions::new();
    for (member, applicant) in applicants.iter().enumerate() {
        for &(topic, index) in applicant.previous {
            if applicant.topics.contains(&topic) && index < counts[&topic] && kept.insert((topic, index)) {
                table.give(member, topic, index);
            }
        }
    }
    let mut topics: Vec<_> = counts.keys().copied().collect();
    topics.sort_by_key(|topic| table.audiences[topic].len());
    for topic in topics {
        for index in (0..counts[&topic]).filter(|index| !kept.contains(&(topic, *index))) {
            let lightest = table.audiences[&topic].iter().filter_map(|class| table.classes[*class].first()).min();
            if let Some(&(_, member)) = lightest {
                table.give(member, topic, index);
            }
        }
    }
    while let Some(&(_, donor)) = table.donors.last() {
        table.relieve(donor);
    }
    let flatten = |(topic, indexes): (Uuid, Vec<i32>)| indexes.into_iter().map(move |index| (topic, index));
    table.hands.into_iter().map(|hand| hand.into_iter().flat_map(flatten).collect()).collect()
}

/// Members by how many partitions they have.
type ByLoad = BTreeSet<(usize, usize)>;

/// An assignment in the making. Members with the same subscription form a class, so the usual group has one.
#[derive(Default)]
struct Table {
    hands: Vec<BTreeMap<Uuid, Vec<i32>>>,
    loads: Vec<usize>,
    class_of: Vec<usize>,
    classes: Vec<ByLoad>,
    /// The classes that subscribe to each topic.
    audiences: BTreeMap<Uuid, Vec<usize>>,
    /// The members that may yet have to give something up.
    donors: ByLoad,
    /// Moves take turns among the topics, so that a newcomer gets some of each.
    last_moved: Uuid,
}

impl Table {
    fn new(applicants: &[Applicant<'_>]) -> Self {
        let (mut table, mut known) = (Self::default(), BTreeMap::new());
        for (member, applicant) in applicants.iter().enumerate() {
            let class = *known.entry(&applicant.topics).or_insert_with(|| {
                let class = table.classes.len();
                table.classes.push(ByLoad::new());
                applicant.topics.iter().for_each(|topic| table.audiences.entry(*topic).or_default().push(class));
                class
            });
            table.class_of.push(class);
            table.classes[class].insert((0, member));
            table.donors.insert((0, member));
        }
        (table.hands, table.loads) = (vec![BTreeMap::new(); applicants.len()], vec![0; applicants.len()]);
        table
    }

    fn set_load(&mut self, member: usize, load: usize) {
        let before = std::mem::replace(&mut self.loads[member], load);
        for ranking in [&mut self.classes[self.class_of[member]], &mut self.donors] {
            if ranking.remove(&(before, member)) {
                ranking.insert((load, member));
            }
        }
    }

    fn give(&mut self, member: usize, topic: Uuid, index: i32) {
        self.hands[member].entry(topic).or_default().push(index);
        self.set_load(member, self.loads[member] + 1);
    }

    /// Moves the partition that the giver got last, which it may never have worked on.
    fn pass(&mut self, giver: usize, taker: usize, topic: Uuid) {
        let Some(index) = self.hands[giver].get_mut(&topic).and_then(Vec::pop) else { return };
        if self.hands[giver][&topic].is_empty() {
            self.hands[giver].remove(&topic);
        }
        self.set_load(giver, self.loads[giver] - 1);
        self.give(taker, topic, index);
        self.last_moved = topic;
    }

    /// Finds the shortest chain of moves from the most loaded donor to a member with at least two fewer, and makes
    /// them. If there is none, then neither it nor anyone within its reach can ever be relieved.
    fn relieve(&mut self, donor: usize) {
        // For each class within reach: who can pass it a partition, and of which topic.
        let mut routes: BTreeMap<usize, (usize, Uuid)> = BTreeMap::new();
        let (mut givers, mut settled) = (vec![donor], vec![donor]);
        while !givers.is_empty() {
            let reached = self.extend_routes(&givers, &mut routes);
            let lightest = reached.iter().filter_map(|class| self.classes[*class].first()).min();
            if let Some(&(_, mut taker)) = lightest.filter(|(load, _)| load + 2 <= self.loads[donor]) {
                while taker != donor {
                    let (giver, topic) = routes[&self.class_of[taker]];
                    self.pass(giver, taker, topic);
                    taker = giver;
                }
                return;
            }
            let members = reached.iter().flat_map(|class| &self.classes[*class]);
            givers = members.filter(|entry| self.donors.contains(entry)).map(|(_, member)| *member).collect();
            settled.extend(&givers);
        }
        settled.into_iter().for_each(|member| _ = self.donors.remove(&(self.loads[member], member)));
    }

    /// Returns the classes that the givers bring within reach.
    fn extend_routes(&self, givers: &[usize], routes: &mut BTreeMap<usize, (usize, Uuid)>) -> Vec<usize> {
        use std::ops::Bound::{Excluded, Unbounded};
        let mut reached = Vec::new();
        for &giver in givers {
            let hand = &self.hands[giver];
            for (topic, _) in hand.range((Excluded(self.last_moved), Unbounded)).chain(hand.range(..=self.last_moved)) {
                if routes.len() == self.classes.len() {
                    return reached;
                }
                for &class in &self.audiences[topic] {
                    routes.entry(class).or_insert_with(|| {
                        reached.push(class);
                        (giver, *topic)
                    });
                }
            }
        }
        reached
    }
}

#[cfg(test)]
mod tests;
