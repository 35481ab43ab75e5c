# docs/operations.md says what to do about each. The thresholds suit the default settings.
groups:
  - name: tierlog-serving
    rules:
      - alert: TierlogDown
        expr: up{job="tierlog"} == 0 or absent(up{job="tierlog"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Prometheus cannot scrape tierlog {{ $labels.instance }}"
      - alert: TierlogPartitionsOffline
        expr: tierlog_offline_partitions > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} partitions on {{ $labels.instance }} cannot serve"
      - alert: TierlogBatchesRefused
        expr: rate(tierlog_refused_batches_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing producers' batches"
      - alert: TierlogConnectionsRunningOut
        expr: tierlog_connections / tierlog_max_connections > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is at {{ $value | humanizePercentage }} of max.connections"
      - alert: TierlogFilesRunningOut
        expr: tierlog_process_open_files / tierlog_process_max_files > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is at {{ $value | humanizePercentage }} of its limit on open files"

  # Every node reports the whole cluster's figures.
  - name: tierlog-cluster
    rules:
      - alert: TierlogNoController
        expr: tierlog_has_controller == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} hears from no controller"
      - alert: TierlogPartitionsShortOfCopies
        expr: max by (job) (tierlog_under_min_isr_partitions) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} partitions have no leader, or too few copies for acks=all"
      - alert: TierlogUnderReplicated
        expr: max by (job) (tierlog_under_replicated_partitions) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} partitions have a replica that is out of sync"

  - name: tierlog-disk
    rules:
      - alert: TierlogDiskOffline
        expr: tierlog_data_dir_offline == 1
        labels: {severity: critical}
        annotations:
          summary: "A sync has failed in {{ $labels.dir }} on {{ $labels.instance }}"
      # A difference from the node's own past is normal after downtime.
      - alert: TierlogClockWrong
        expr: abs(tierlog_clock_skew_seconds{witness!="past"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The clock of {{ $labels.instance }} differs from that of a {{ $labels.witness }}"
      - alert: TierlogDiskFull
        expr: tierlog_data_dir_full == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.dir }} on {{ $labels.instance }} is full, and writes are refused"
      # Uploaded segments make way by themselves, so only what is not uploaded can fill the disk.
      - alert: TierlogDiskFilling
        expr: >-
          (tierlog_pending_upload_bytes + tierlog_untiered_bytes)
          / on (job, instance) sum by (job, instance) (tierlog_data_dir_size_bytes > 0) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Records that are not in the bucket take {{ $value | humanizePercentage }} of the disk on {{ $labels.instance }}"
      - alert: TierlogDiskSlow
        expr: rate(tierlog_sync_seconds_total[5m]) / rate(tierlog_syncs_total[5m]) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A sync on {{ $labels.instance }} takes {{ $value | humanizeDuration }} on average"

  - name: tierlog-bucket
    rules:
      - alert: TierlogBucketAway
        expr: avg_over_time(tierlog_bucket_up[2m]) < 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The bucket does not answer {{ $labels.instance }}"
      - alert: TierlogRestorePointOld
        expr: tierlog_restore_point_age_seconds > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Losing the disk of {{ $labels.instance }} would cost up to {{ $value | humanizeDuration }} of records"
      - alert: TierlogUploadsBehind
        expr: tierlog_oldest_unuploaded_record_age_seconds > 1800
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A segment on {{ $labels.instance }} has waited {{ $value | humanizeDuration }} for its upload"
      - alert: TierlogPartitionsFailing
        expr: tierlog_failing_partitions > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Background work keeps failing for {{ $value }} partitions on {{ $labels.instance }}"
      - alert: TierlogCompactionFailing
        expr: increase(tierlog_compaction_failures_total[15m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Compaction keeps failing on {{ $labels.instance }}"
      # A lag falls whenever an export succeeds, and `resets` counts the falls.
      - alert: TierlogExportStalled
        expr: tierlog_export_lag_records > 0 and resets(tierlog_export_lag_records[30m]) == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The export of {{ $labels.topic }} has made no headway for an hour"
      - alert: TierlogReplicaStale
        expr: tierlog_replica_staleness_seconds > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The replica {{ $labels.instance }} was last current {{ $value | humanizeDuration }} ago"

  - name: tierlog-clients
    rules:
      - alert: TierlogCertificateExpiring
        expr: tierlog_tls_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.instance }} expires in {{ $value | humanizeDuration }}"
      - alert: TierlogLoginsFailing
        expr: rate(tierlog_failed_logins_total[5m]) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Logins to {{ $labels.instance }} keep failing"
      - alert: TierlogTransactionStuck
        expr: tierlog_oldest_transaction_seconds > 1200
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A transaction on {{ $labels.instance }} has been open for {{ $value | humanizeDuration }}"
      # A finished replay keeps its group, and its source goes on growing.
      - alert: TierlogGroupStalled
        expr: >-
          count by (job, instance, group) (
            tierlog_group_lag_records{group!~"tierlog-replay[.].*"} > 1000
            and resets(tierlog_group_lag_records[15m]) == 0
          )
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Group {{ $labels.group }} is not catching up in {{ $value }} partitions"
