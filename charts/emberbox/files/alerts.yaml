groups:
  - name: emberbox
    rules:
      - alert: EmberboxNoOperator
        expr: absent(emberbox_operator_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No operator holds the Lease, so nothing starts, pauses or expires. Run `emberbox doctor`.
      - alert: EmberboxNoGateway
        expr: absent(emberbox_gateway_streams)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No gateway runs, so nobody can enter a sandbox and no namespace can be deleted. Run `emberbox doctor`.
      - alert: EmberboxAgentDown
        expr: emberbox_agent_up == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The agent on {{ $labels.node }} is out of reach. Run `emberbox doctor`.
      - alert: EmberboxStoreNearlyFull
        expr: emberbox_store_bytes{state="free"} < 10 * 2^30
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The store of {{ $labels.instance }} has less than 10 GiB free. Pauses will soon have to wait.
      - alert: EmberboxQuotaRefusals
        expr: rate(emberbox_quota_refusals_total[10m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A quota on {{ $labels.instance }} has been refusing captures or disks for half an hour.
      - alert: EmberboxCheckpointCorrupt
        expr: increase(emberbox_operation_failures_total{reason="CheckpointCorrupt"}[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: A checkpoint on {{ $labels.instance }} fails its digests. Check the node's disk.
      - alert: EmberboxCollectionRefused
        expr: increase(emberbox_collections_total{outcome="refused"}[1h]) > 2
        labels: {severity: warning}
        annotations:
          summary: The collector on {{ $labels.instance }} removes nothing. `kubectl sandbox gc` says why.
      - alert: EmberboxBucketDown
        expr: emberbox_bucket_down == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The operator cannot use the bucket. Run `emberbox doctor`.
      - alert: EmberboxBucketBacklog
        expr: emberbox_bucket_backlog_oldest_seconds > 1800
        labels: {severity: warning}
        annotations:
          summary: A pause, stop or Checkpoint has not reached the bucket in half an hour. Run `emberbox doctor`.
      - alert: EmberboxBucketDamaged
        expr: emberbox_bucket_damaged > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: Data in the bucket is missing or damaged. `emberbox doctor` names it.
      - alert: EmberboxBucketNotCollected
        expr: increase(emberbox_bucket_collections_total{outcome="refused"}[2d]) > 4
        labels: {severity: warning}
        annotations:
          summary: The bucket's collector keeps stopping. `emberbox doctor` says why.
      - alert: EmberboxSandboxesStalled
        expr: emberbox_sandboxes_stalled > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $value }} sandboxes need a person. `emberbox doctor` names them."
      - alert: EmberboxQueueBacklog
        expr: emberbox_queue_depth > 1000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The operator is falling behind. Check its CPU, and the API server's latency.
      - alert: EmberboxCertificateExpiring
        expr: emberbox_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The operator has not renewed the Secret {{ $labels.secret }}. Its log says why.
