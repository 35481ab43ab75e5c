"""Each alert on made-up series, evaluated by promtool."""

import subprocess

import pytest
import yaml

from harness import infra

DAY = 86_400
# A healthy server for two hours, in promtool's notation, with a sample a minute.
HEALTHY = {
    "up": "1x120",
    "tierlog_offline_partitions": "0x120",
    "tierlog_refused_batches_total": "0x100 3x20",
    "tierlog_connections": "50x120",
    "tierlog_clock_skew_seconds{witness='store'}": "0x120",
    "tierlog_clock_skew_seconds{witness='past'}": "9000x120",
    "tierlog_max_connections": "100x120",
    "tierlog_process_open_files": "50x120",
    "tierlog_process_max_files": "100x120",
    "tierlog_has_controller": "1x119 0",
    "tierlog_under_min_isr_partitions": "0x120",
    "tierlog_under_replicated_partitions": "0x115 4x5",
    "tierlog_data_dir_offline{dir='a'}": "0x120",
    "tierlog_data_dir_full{dir='a'}": "0x120",
    "tierlog_data_dir_size_bytes{dir='a'}": "500x120",
    "tierlog_data_dir_size_bytes{dir='b'}": "500x120",
    "tierlog_pending_upload_bytes": "400x120",
    "tierlog_untiered_bytes": "0x120",
    "tierlog_syncs_total": "0+600x120",
    "tierlog_sync_seconds_total": "0+3x120",
    "tierlog_bucket_up": "1x117 0 1 0",
    "tierlog_oldest_unuploaded_record_age_seconds": "290x120",
    "tierlog_failing_partitions": "0x110 1x10",
    "tierlog_compaction_failures_total": "0x100 1x20",
    "tierlog_export_lag_records{topic='busy'}": " ".join(["10+100x14"] * 9),
    "tierlog_export_lag_records{topic='quiet'}": "0x110 1x10",
    "tierlog_replica_staleness_seconds": "2x120",
    "tierlog_tls_certificate_expiry_timestamp_seconds": f"{30 * DAY}x120",
    "tierlog_failed_logins_total": "0+1x120",
    "tierlog_oldest_transaction_seconds": "800x120",
    "tierlog_group_lag_records{group='busy'}": " ".join(["5000+100x4"] * 25),
    "tierlog_group_lag_records{group='tierlog-replay.a.b.0'}": "5000+100x120",
}
# The one series that makes each alert fire, and no other.
TROUBLES = {
    "TierlogClockWrong": ("tierlog_clock_skew_seconds{witness='store'}", "0x100 -600x20"),
    "TierlogDown": ("up", "1x110 0x10"),
    "TierlogPartitionsOffline": ("tierlog_offline_partitions", "0x110 2x10"),
    "TierlogBatchesRefused": ("tierlog_refused_batches_total", "0+1x120"),
    "TierlogConnectionsRunningOut": ("tierlog_connections", "95x120"),
    "TierlogFilesRunningOut": ("tierlog_process_open_files", "85x120"),
    "TierlogNoController": ("tierlog_has_controller", "1x110 0x10"),
    "TierlogPartitionsShortOfCopies": ("tierlog_under_min_isr_partitions", "0x110 1x10"),
    "TierlogUnderReplicated": ("tierlog_under_replicated_partitions", "0x100 4x20"),
    "TierlogDiskOffline": ("tierlog_data_dir_offline{dir='a'}", "0x119 1"),
    "TierlogDiskFull": ("tierlog_data_dir_full{dir='a'}", "0x110 1x10"),
    "TierlogDiskFilling": ("tierlog_pending_upload_bytes", "600x120"),
    "TierlogDiskSlow": ("tierlog_sync_seconds_total", "0+90x120"),
    "TierlogBucketAway": ("tierlog_bucket_up", "1x100 0x20"),
    "TierlogRestorePointOld": ("tierlog_restore_point_age_seconds", "0+60x120"),
    "TierlogUploadsBehind": ("tierlog_oldest_unuploaded_record_age_seconds", "0+60x120"),
    "TierlogPartitionsFailing": ("tierlog_failing_partitions", "1x120"),
    "TierlogCompactionFailing": ("tierlog_compaction_failures_total", "0+1x120"),
    "TierlogExportStalled": ("tierlog_export_lag_records{topic='busy'}", "10+100x120"),
    "TierlogReplicaStale": ("tierlog_replica_staleness_seconds", "0+60x120"),
    "TierlogCertificateExpiring": (
        "tierlog_tls_certificate_expiry_timestamp_seconds",
        f"{10 * DAY}x120",
    ),
    "TierlogLoginsFailing": ("tierlog_failed_logins_total", "0+60x120"),
    "TierlogTransactionStuck": ("tierlog_oldest_transaction_seconds", "0+60x120"),
    "TierlogGroupStalled": ("tierlog_group_lag_records{group='busy'}", "5000x120"),
}


def assert_firing(directory, series, expected):
    def selector(name):
        metric, _, labels = name.rstrip("}").partition("{")
        return f"{metric}{{job='tierlog',instance='one',{labels}}}"

    question = {
        "expr": "count by (alertname) (ALERTS{alertstate='firing'})",
        "eval_time": "2h",
        "exp_samples": [{"labels": f"{{alertname='{name}'}}", "value": 1} for name in expected],
    }
    inputs = [{"series": selector(name), "values": values} for name, values in series.items()]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [question]}
    file = directory / "test.yaml"
    rules = str(infra.INFRA / "monitoring/alerts.yaml")
    file.write_text(yaml.safe_dump({"rule_files": [rules], "tests": [test]}))
    done = subprocess.run(["promtool", "test", "rules", file], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_healthy_server_raises_nothing_and_a_missing_one_does(tmp_path):
    assert_firing(tmp_path, HEALTHY, [])
    assert_firing(tmp_path, {}, ["TierlogDown"])


def test_untiered_records_count_towards_a_filling_disk(tmp_path):
    assert_firing(tmp_path, HEALTHY | {"tierlog_untiered_bytes": "200x120"}, ["TierlogDiskFilling"])


@pytest.mark.parametrize("name", [rule["alert"] for rule in infra.alerts()])
def test_each_alert_fires_on_its_trouble_alone(tmp_path, name):
    assert_firing(tmp_path, HEALTHY | dict([TROUBLES[name]]), [name])
