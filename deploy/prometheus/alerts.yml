# Each alert has an entry in the runbook, which the package installs under /usr/share/doc/syncline.
# Rules on links leave out `instance`, so that an alert outlasts a change of leader or a move.
groups:
  - name: syncline
    rules:
      - alert: SynclineNodeDown
        expr: max by (job, node, role) (syncline_node_up) == 0
        for: 30s
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} {{ $labels.node }} does not answer the leader"
          runbook: docs/monitoring.md#synclinenodedown

      - alert: SynclineNotScraped
        expr: up{job=~"syncline.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Prometheus cannot scrape {{ $labels.instance }}"
          runbook: docs/monitoring.md#synclinenotscraped

      - alert: SynclineNoLeader
        expr: |
          count by (job) (up{job=~"syncline.*"})
          unless on (job) syncline_raft_state{state="leader"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No coordinator leads, so links cannot move and are not being watched"
          runbook: docs/monitoring.md#synclinenoleader

      - alert: SynclineLinkFailed
        expr: max by (job, link) (syncline_link_state{state="failed"}) == 1
        for: 15s
        labels: {severity: critical}
        annotations:
          summary: "Link {{ $labels.link }} has failed"
          runbook: docs/monitoring.md#synclinelinkfailed

      - alert: SynclineLinkInterrupted
        expr: |
          max by (job, link) (syncline_link_error) == 1
          unless on (job, link) syncline_link_state{state=~"stopped|failed"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Link {{ $labels.link }} keeps retrying"
          runbook: docs/monitoring.md#synclinelinkinterrupted

      # A link that is working off a pause or a first copy is left alone while it gains on its source.
      - alert: SynclineLagHigh
        expr: |
          max by (job, link) (syncline_link_lag_seconds - syncline_link_planned_lag_seconds) > 60
          and on (job, link) syncline_link_state{state="importing"} == 1
          unless on (job, link) deriv(syncline_link_lag_seconds[5m]) < -0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Link {{ $labels.link }} is over a minute behind, and is not catching up"
          runbook: docs/monitoring.md#synclinelaghigh

      - alert: SynclineQueueFull
        expr: |
          max by (job, link, queue) (syncline_queue_full) == 1
          unless on (job, link) syncline_link_state{state=~"paused|stopped"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.queue }} queue of link {{ $labels.link }} takes no more"
          runbook: docs/monitoring.md#synclinequeuefull

      - alert: SynclineSingleCopy
        expr: |
          max by (job, link) (syncline_link_single_copy) == 1
          unless on (job, link) syncline_link_state{state=~"paused|stopped"} == 1
          unless on (job, link) syncline_link_planned_lag_seconds > 60
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Some changes of link {{ $labels.link }} are held on one disk only"
          runbook: docs/monitoring.md#synclinesinglecopy

      # This holds in any state, since no plan includes filling the source's disk.
      - alert: SynclineSourceLogRetained
        expr: max by (job, link) (syncline_source_retained_bytes / syncline_source_retained_limit_bytes) > 2
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "Link {{ $labels.link }} keeps over twice max_source_wal on its source"
          runbook: docs/monitoring.md#synclinesourcelogretained

      - alert: SynclineDiskFilling
        expr: |
          syncline_disk_available_bytes < 1024 ^ 3
          or (
            predict_linear(syncline_disk_available_bytes[1h], 4 * 3600) < 0
            and syncline_disk_available_bytes / syncline_disk_size_bytes < 0.4
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The disk of {{ $labels.instance }} is nearly full, or will be within four hours"
          runbook: docs/monitoring.md#synclinediskfilling

      - alert: SynclineCertificateNotRenewed
        expr: time() - syncline_certificate_renewal_timestamp_seconds > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not renewed its certificate"
          runbook: docs/monitoring.md#synclinecertificatenotrenewed

      - alert: SynclineTransactionInDoubt
        expr: max by (job, group) (syncline_group_in_doubt_transactions) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A transaction stays prepared on a source of group {{ $labels.group }}"
          runbook: docs/monitoring.md#synclinetransactionindoubt
