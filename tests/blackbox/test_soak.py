"""A short form of tests/soak."""

import pytest

from soaking import checks, cluster, disasters
from soaking.history import COPY, LEDGER, PLAIN, TABLE, History, Outcome, Place, Transaction, Write
from soaking.run import soak


@pytest.mark.timeout(600)
def test_nothing_is_lost_doubled_or_reordered_by_kills_and_bucket_faults(tmp_path, minio):
    report = soak(tmp_path, minio, kills=10, pause=0.5, seed=1)
    assert report.anomalies == []
    for figure in ("transactions committed", "transactions of the copiers", "exported rows"):
        assert report.figures[figure] > 0


@pytest.mark.timeout(600)
def test_nor_by_each_kind_of_fault_in_a_cluster(tmp_path, minio):
    report = cluster.soak(tmp_path, minio, len(cluster.NODE_FAULTS), seed=1, progress=print)
    assert report.anomalies == []
    for figure in ("transactions committed", "transactions of the copiers", "exported rows"):
        assert report.figures[figure] > 0


@pytest.mark.timeout(600)
def test_a_restore_shows_an_exactly_once_pipeline_at_one_moment(tmp_path, minio):
    report = disasters.soak(tmp_path, minio, disasters=2, seed=1, progress=print)
    assert report.anomalies == []
    assert report.figures["restores"] == 2 and report.figures["orders through both stages"] > 0


@pytest.mark.parametrize(
    ("read", "complaint"),
    [
        ([1, 2], None),
        ([1], "missing from"),
        ([1, 2, 2], "doubled or reordered"),
        ([2, 1], "doubled or reordered"),
        ([1, 2, 3], "surplus in"),
    ],
)
def test_the_checks_notice(read, complaint):
    def log(topic, numbers):
        writes = [Write(topic, 0, b"w:%d" % number, b"v") for number in numbers]
        return [(Place(topic, 0, offset), write) for offset, write in enumerate(writes)]

    *committed, aborted = (write for _, write in log(LEDGER, [1, 2, 3]))
    history = History(
        transactions=[
            Transaction(committed, Outcome.COMMITTED),
            Transaction([aborted], Outcome.ABORTED),
        ]
    )
    logs = {PLAIN: [], TABLE: [], LEDGER: log(LEDGER, read), COPY: log(COPY, read)}
    anomalies = "\n".join(checks.check_logs(history, logs))
    assert f"{complaint} " in anomalies if complaint else not anomalies
