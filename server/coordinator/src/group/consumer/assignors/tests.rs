use fastrand::Rng;

use super::*;

type Counts = BTreeMap<Uuid, i32>;

fn topic(number: usize) -> Uuid {
    Uuid::from_u128(number as u128)
}

/// Also checks that each partition went to exactly one member, which subscribes to it.
fn run(assignor: Assignor, topics: &[BTreeSet<Uuid>], previous: &[Partitions], counts: &Counts) -> Vec<Partitions> {
    let nothing = Partitions::new();
    let applicant = |(member, topics): (usize, &BTreeSet<Uuid>)| Applicant {
        instance_id: None,
        topics: topics.clone(),
        previous: previous.get(member).unwrap_or(&nothing),
    };
    let mut counts = counts.clone();
    counts.retain(|topic, _| topics.iter().any(|own| own.contains(topic)));
    let targets = assign(assignor, &Vec::from_iter(topics.iter().enumerate().map(applicant)), &counts);
    let mut given: Vec<_> = targets.iter().flatten().copied().collect();
    given.sort();
    assert_eq!(given, Vec::from_iter(counts.iter().flat_map(|(topic, count)| (0..*count).map(|at| (*topic, at)))));
    assert!(targets.iter().zip(topics).all(|(target, own)| target.iter().all(|(topic, _)| own.contains(topic))));
    targets
}

fn random_counts(rng: &mut Rng, topics: usize, most: i32) -> Counts {
    (0..topics).map(|number| (topic(number), rng.i32(1..=most))).collect()
}

fn random_topics(rng: &mut Rng, counts: &Counts, members: usize) -> Vec<BTreeSet<Uuid>> {
    (0..members).map(|_| counts.keys().copied().filter(|_| rng.bool()).collect()).collect()
}

/// The least sum of squared loads, by trying every assignment.
fn best_spread(partitions: &[Uuid], topics: &[BTreeSet<Uuid>], loads: &mut [usize]) -> usize {
    let Some((first, rest)) = partitions.split_first() else { return loads.iter().map(|load| load * load).sum() };
    let spreads = (0..topics.len()).filter(|member| topics[*member].contains(first)).map(|member| {
        loads[member] += 1;
        let spread = best_spread(rest, topics, loads);
        loads[member] -= 1;
        spread
    });
    spreads.min().unwrap()
}

#[test]
fn uniform_is_as_even_as_the_subscriptions_allow_and_then_stays_put() {
    for seed in 0..400 {
        let mut rng = Rng::with_seed(seed);
        let counts = random_counts(&mut rng, 3, 3);
        let previous = run(Assignor::Uniform, &random_topics(&mut rng, &counts, 3), &[], &counts);
        let topics = random_topics(&mut rng, &counts, 4);
        let targets = run(Assignor::Uniform, &topics, &previous, &counts);
        let partitions: Vec<_> = targets.iter().flatten().map(|(topic, _)| *topic).collect();
        let spread: usize = targets.iter().map(|target| target.len().pow(2)).sum();
        assert_eq!(spread, best_spread(&partitions, &topics, &mut [0; 4]), "seed {seed}");
        assert_eq!(run(Assignor::Uniform, &topics, &targets, &counts), targets, "seed {seed}");
    }
}

#[test]
fn uniform_moves_only_what_a_newcomer_needs_or_a_leaver_had() {
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let (counts, members) = (random_counts(&mut rng, 4, 30), rng.usize(2..12));
        let everyone = |members| vec![counts.keys().copied().collect(); members];
        let before = run(Assignor::Uniform, &everyone(members), &[], &counts);
        let grown = run(Assignor::Uniform, &everyone(members + 1), &before, &counts);
        assert!(before.iter().zip(&grown).all(|(old, new)| new.is_subset(old)), "seed {seed}");
        assert_eq!(grown[members].len(), counts.values().sum::<i32>() as usize / (members + 1), "seed {seed}");
        let shrunk = run(Assignor::Uniform, &everyone(members - 1), &before, &counts);
        assert!(before.iter().zip(&shrunk).all(|(old, new)| new.is_superset(old)), "seed {seed}");
    }
}

#[test]
fn uniform_shares_out_a_large_group() {
    let counts: Counts = (0..100).map(|number| (topic(number), 100)).collect();
    let everyone = |members| vec![counts.keys().copied().collect(); members];
    let alone = run(Assignor::Uniform, &everyone(1), &[], &counts);
    assert!(run(Assignor::Uniform, &everyone(500), &alone, &counts).iter().all(|target| target.len() == 20));
}

#[test]
fn range_cuts_equal_topics_alike() {
    let counts = Counts::from([(topic(0), 5), (topic(1), 5)]);
    let targets = run(Assignor::Range, &vec![counts.keys().copied().collect(); 3], &[], &counts);
    for (target, indexes) in targets.iter().zip([vec![0, 1], vec![2, 3], vec![4]]) {
        assert_eq!(crate::group::consumer::by_topic(target), [(topic(0), indexes.clone()), (topic(1), indexes)]);
    }
    for seed in 0..100 {
        let mut rng = Rng::with_seed(seed);
        let counts = random_counts(&mut rng, 4, 9);
        run(Assignor::Range, &random_topics(&mut rng, &counts, 5), &[], &counts);
    }
}
