"""Shows that the simulation has teeth: each mutant removes one safeguard from a copy of the source.

All mutants go into one build, and an environment variable turns one on. A mutant counts as caught
only if a seed fails by the rule that the safeguard is there for, and passes without the mutant.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ["Cargo.toml", "Cargo.lock", "hot", "tier", "compactor", "schema", "server"]
SEEDS = 1000
SINGLE, CLUSTER = "single_keeps_the_rules", "cluster_keeps_the_rules"
POINTS = "directed::restore_points_are_of_one_moment"
TRANSACTION_DRIVER = "server/coordinator/src/transaction_service/driver.rs"
END_OF_NOTES = "return Ok(summarize(self.current(id)?.notes.lock().as_deref().unwrap())); }"
LOST_OR_DIFFERENT = r"rule [13]: "
LOST_IN_A_CRASH = r"(?:rule 1: .* was promised|a crash has cost a partition: .*)"


@dataclass(frozen=True)
class Mutant:
    """In `replacement`, `ON` is true while this mutant is the chosen one."""

    test: str
    file: str
    original: str
    replacement: str
    complaint: str


def in_place_of_steps(arms: str, lacking: str) -> Mutant:
    """`arms` come first among a node's steps of a restore point."""
    file, anchor = "server/maintenance/src/points/participant.rs", "Step::Hold => {"
    return Mutant(POINTS, file, anchor, arms + anchor, f"rule 7: .* without {lacking}")


MUTANTS = {
    "no-sync": Mutant(
        SINGLE,
        "hot/src/log/flush.rs",
        "file.sync().at(segment.path())?;",
        "if !ON { file.sync().at(segment.path())?; }",
        r"(?:rule 1: .* was promised|a crash has cost a partition: .* were synced)",
    ),
    "no-sync-of-the-wal": Mutant(
        SINGLE,
        "hot/src/wal/file.rs",
        "self.sync()?;",
        "if !ON { self.sync()?; }",
        LOST_IN_A_CRASH,
    ),
    "trim-before-the-segments-are-synced": Mutant(
        SINGLE,
        "hot/src/wal/mod.rs",
        "sync_segments(&*self.disk, &self.segments)?;",
        "if !ON { sync_segments(&*self.disk, &self.segments)?; }",
        LOST_IN_A_CRASH,
    ),
    "count-unsynced-copies": Mutant(
        CLUSTER,
        "server/cluster/src/leadership.rs",
        "{ position.synced } else { position.end }",
        "{ if ON { position.end } else { position.synced } } else { position.end }",
        LOST_OR_DIFFERENT,
    ),
    "no-listing-after-commit": Mutant(
        SINGLE,
        "tier/src/journal/mod.rs",
        "is_ours && self.list(Some(sequence)).await?.is_empty()",
        "is_ours && (ON || self.list(Some(sequence)).await?.is_empty())",
        r"rule 3: .* is evicted",
    ),
    "no-wait-before-eviction": Mutant(
        SINGLE,
        "tier/src/log/commit.rs",
        "draft.begin_commit();",
        "draft.begin_commit(); if ON { self.publish(&next).await; }",
        r"rule 3: .* is evicted",
    ),
    "trust-the-wall-clock": Mutant(
        SINGLE,
        "tier/src/clock.rs",
        "if wall_ms.saturating_sub(least_ms) > TOLERANCE_MS { least_ms }",
        "if !ON && wall_ms.saturating_sub(least_ms) > TOLERANCE_MS { least_ms }",
        r"rule (?:1|4|5|11): .* (?:has lost offset|too soon)",
    ),
    "purge-at-once": Mutant(
        SINGLE,
        "tier/src/log/start.rs",
        "self.cut(offset, 0)",
        "self.cut(offset, if ON { offset } else { 0 })",
        r"rule 11: .* has lost offset",
    ),
    "truncate-by-length": Mutant(
        CLUSTER,
        "hot/src/epochs.rs",
        "let Some(last) = follower_epoch else",
        "let Some(last) = follower_epoch.filter(|_| !ON) else",
        LOST_OR_DIFFERENT,
    ),
    "commit-with-one-follower": Mutant(
        CLUSTER,
        "server/cluster/src/leadership.rs",
        "self.counted().chain(self.approaching.iter().copied());",
        "self.counted().chain(self.approaching.iter().copied()).take(if ON { 1 } else { 99 });",
        LOST_OR_DIFFERENT,
    ),
    "shrink-without-the-controller": Mutant(
        CLUSTER,
        "server/cluster/src/leadership.rs",
        "self.partition.isr.iter().chain(proposed)",
        "self.partition.isr.iter().filter(|_| !ON || self.proposal.is_none()).chain(proposed)",
        LOST_OR_DIFFERENT,
    ),
    "elect-outside-the-isr": Mutant(
        CLUSTER,
        "server/cluster/src/partition.rs",
        ".or_else(|| first_of(&self.eligible))",
        ".or_else(|| first_of(if ON { &self.replicas } else { &self.eligible }))",
        LOST_OR_DIFFERENT,
    ),
    "elect-in-the-same-epoch": Mutant(
        CLUSTER,
        "server/cluster/src/partition.rs",
        "self.leader_epoch = self.leader_epoch.saturating_add(1);",
        "self.leader_epoch = self.leader_epoch.saturating_add((!ON).into());",
        r"rule 1: .* is led by",
    ),
    "never-fence-a-node": Mutant(
        "directed::a_failover_needs_no_bucket",
        "server/cluster/src/liveness.rs",
        "let is_heard = node == self.controller",
        "let is_heard = ON || node == self.controller",
        r"after .*, no other node than",
    ),
    "no-fence-in-the-bucket": Mutant(
        CLUSTER,
        "tier/src/journal/mod.rs",
        "Some(rival) if rival.epoch >= self.epoch",
        "Some(rival) if !ON && rival.epoch >= self.epoch",
        r"a fenced leader has committed",
    ),
    "serve-without-a-lease": Mutant(
        "directed::a_leader_that_is_cut_off_from_its_peers_lets_its_clients_go",
        "server/replication/src/replica/mod.rs",
        "!self.shared.membership.has_lease()",
        "!ON && !self.shared.membership.has_lease()",
        r"the former leader takes a write",
    ),
    "fence-despite-followers": Mutant(
        "directed::a_leader_with_its_followers_serves_without_a_controller",
        "server/replication/src/replica/mod.rs",
        "!leadership.rivals().all(is_following)",
        "ON || !leadership.rivals().all(is_following)",
        r"after .*, a write fails",
    ),
    "delete-behind-an-eligible-replica": Mutant(
        "directed::an_eligible_replica_undoes_no_deletion",
        "server/replication/src/replica/watermark.rs",
        "leadership.has_eligible_replicas()",
        "!ON && leadership.has_eligible_replicas()",
        r".*: deleted records are back",
    ),
    "stop-without-a-last-word": Mutant(
        "directed::nodes_that_stop_together_upload_all_that_they_acknowledged",
        "server/replication/src/handover.rs",
        "for (id, leader_epoch, offset) in told {",
        "for (id, leader_epoch, offset) in told.into_iter().filter(|_| !ON) {",
        r".*on the disks alone",
    ),
    "keep-the-undeleted-start": Mutant(
        "directed::followers_join_after_a_restore_from_a_manifest_that_predates_an_undelete",
        "server/cluster/src/leadership.rs",
        "self.known.start.min(start)",
        "self.known.start.min(if ON { i64::MAX } else { start })",
        r"after .* lacks a leader or a full ISR",
    ),
    "one-fetcher-for-all-disks": Mutant(
        "directed::a_follower_whose_disk_hangs_goes_on_copying_to_its_other_disk",
        "server/replication/src/fetcher.rs",
        "Arc::ptr_eq(&replica.data_dir(), &self.node.data_dirs[self.dir])",
        "if ON { self.dir == 0 } else "
        "{ Arc::ptr_eq(&replica.data_dir(), &self.node.data_dirs[self.dir]) }",
        r"after .*, a write to the sound disks fails",
    ),
    "no-deadline-for-the-disk": Mutant(
        "directed::a_hanging_read_takes_the_directory_offline",
        "hot/src/disk/watched.rs",
        "fn timed<T>(&self, call: impl FnOnce() -> T) -> T {",
        "fn timed<T>(&self, call: impl FnOnce() -> T) -> T { if ON { return call(); }",
        r"after .*, no other node than",
    ),
    "count-what-arrives-during-a-sync": Mutant(
        SINGLE,
        "hot/src/log/flush.rs",
        "self.synced_offset = self.synced_offset.max(end_offset);",
        "self.synced_offset = if ON { self.end_offset() } "
        "else { self.synced_offset.max(end_offset) };",
        LOST_IN_A_CRASH,
    ),
    "stable-offset-follows-the-sync": Mutant(
        "directed::the_last_stable_offset_waits_for_a_marker_that_only_the_leader_has",
        "hot/src/log/flush.rs",
        "self.note_synced((unsynced.segment",
        "if ON { self.stable_offset(self.synced_offset); } self.note_synced((unsynced.segment",
        r".* has passed a marker",
    ),
    "no-hold": Mutant(
        POINTS,
        TRANSACTION_DRIVER,
        "self.commit_hold.pass().await;",
        "if !ON { self.commit_hold.pass().await; }",
        r"rule 7: .* without a commit's",
    ),
    "no-hold-for-completions": Mutant(
        POINTS,
        TRANSACTION_DRIVER,
        "state.as_ref().is_some_and(commits)",
        "(state.as_ref().is_some_and(commits) && !(ON && "
        "state.as_ref().is_some_and(|it| matches!(it.phase, Phase::Complete { .. }))))",
        r"rule 7: .* without a commit's marker",
    ),
    "release-early": in_place_of_steps(
        "Step::NoteRecords if ON => { self.note(id, |it| !it.is_internal())?; hold.release(id); }"
        "Step::NoteRest if ON => {"
        "    self.note(id, |it| it.is_internal() && it.name != OFFSETS_TOPIC)?;" + END_OF_NOTES,
        "a commit's",
    ),
    "offsets-with-the-records": in_place_of_steps(
        "Step::NoteOffsets if ON => {} Step::NoteRecords if ON =>"
        "    self.note(id, |it| !it.is_internal() || it.name == OFFSETS_TOPIC)?,",
        "an offset's output",
    ),
    "schemas-with-the-records": in_place_of_steps(
        "Step::NoteRecords if ON =>"
        "    self.note(id, |it| !it.is_internal() || it.name == SCHEMAS_TOPIC)?,"
        "Step::NoteRest if ON => { hold.release(id);"
        "    self.note(id, |it| it.is_internal() && it.name != OFFSETS_TOPIC"
        "       && it.name != SCHEMAS_TOPIC)?;" + END_OF_NOTES,
        "a record's schema",
    ),
    "upload-without-a-point": Mutant(
        SINGLE,
        "server/maintenance/src/points/mod.rs",
        "if self.is_waived.load(SeqCst) { i64::MAX }",
        "if ON || self.is_waived.load(SeqCst) { i64::MAX }",
        r"rule 3: .* no restore point has passed",
    ),
}


def mutate(name: str, copy: Path) -> None:
    mutant = MUTANTS[name]
    path = copy / mutant.file
    source = path.read_text()
    if source.count(mutant.original) != 1:
        sys.exit(f"error: {mutant.file} has changed; update the mutant {name} in {__file__}")
    switch = f'std::env::var_os("TIERLOG_MUTANT").is_some_and(|it| it == "{name}")'
    replacement = re.sub(r"\bON\b", switch, mutant.replacement)
    path.write_text(source.replace(mutant.original, replacement))


def build(copy: Path) -> str:
    """Returns the test program."""
    command = ["cargo", "test", "--locked", "--package", "tierlog-broker", "--lib", "--no-run"]
    command += ["--config", str(ROOT / "tests/simulation/dependencies.toml")]
    command += ["--message-format", "json-render-diagnostics"]
    output = subprocess.run(command, cwd=copy, stdout=subprocess.PIPE, text=True, check=True).stdout
    artifacts = (json.loads(line) for line in output.splitlines())
    built = (it for it in artifacts if it.get("target", {}).get("name") == "tierlog_broker")
    return next(str(it["executable"]) for it in built if it.get("executable"))


def simulate(program: str, test: str, seeds: str, mutant: str) -> subprocess.Popen[str]:
    env = {"TIERLOG_TEST_SEEDS": seeds, "TIERLOG_MUTANT": mutant, "RUST_BACKTRACE": "0"}
    return subprocess.Popen(
        [program, "--nocapture", "--exact", f"simulation::{test}"],
        env=os.environ | env,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )


def passes_unmutated(program: str, test: str, seed: int) -> bool:
    run = simulate(program, test, f"{seed}..{seed + 1}", "")
    run.communicate()
    return run.returncode == 0


def is_caught(name: str, program: str) -> bool:
    mutant, output = MUTANTS[name], ""
    with simulate(program, mutant.test, str(SEEDS), name) as run:
        for line in run.stderr or []:
            output += line
            failure = re.search(rf"thread 'seed (\d+)'.*\n({mutant.complaint}.*)\n\Z", output)
            if failure and passes_unmutated(program, mutant.test, int(failure[1])):
                run.kill()
                print(f"{name}: caught by seed {failure[1]}: {failure[2]}", flush=True)
                return True
    print(f"{output[-3000:]}\n{name}: NOT caught by {SEEDS} seeds", flush=True)
    return False


def main(names: list[str]) -> int:
    if unknown := [name for name in names if name not in MUTANTS]:
        sys.exit(f"error: there is no mutant {unknown[0]}; choose from {', '.join(MUTANTS)}")
    with tempfile.TemporaryDirectory() as directory:
        copy = Path(directory)
        # New modification times, or Cargo would take an earlier run's build for current.
        for name in SOURCES:
            if (ROOT / name).is_dir():
                shutil.copytree(ROOT / name, copy / name, copy_function=shutil.copy)
            else:
                shutil.copy(ROOT / name, copy / name)
        for name in MUTANTS:
            mutate(name, copy)
        program = build(copy)
        outcomes = [is_caught(name, program) for name in names or MUTANTS]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
