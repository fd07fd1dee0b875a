# promtool test rules deploy/prometheus/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a node that is down, but not one that restarts
    interval: 1m
    input_series:
      - {series: 'syncline_node_up{job="syncline", node="w1", role="worker"}', values: 1 0x30}
      - {series: 'syncline_node_up{job="syncline", node="w2", role="worker"}', values: 1 1 0 1x30}
    alert_rule_test:
      - alertname: SynclineNodeDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: syncline, node: w1, role: worker, severity: warning}
            exp_annotations:
              summary: The worker w1 does not answer the leader
              runbook: docs/monitoring.md#synclinenodedown

  - name: a cluster with no leader, beside one with a leader and a stranger
    interval: 1m
    input_series:
      - {series: 'up{job="syncline", instance="c1"}', values: 0x30}
      - {series: 'up{job="syncline", instance="c2"}', values: 1x30}
      - {series: 'syncline_raft_state{job="syncline", instance="c2", state="leader"}', values: 0x30}
      - {series: 'up{job="syncline-eu", instance="c9"}', values: 1x30}
      - {series: 'syncline_raft_state{job="syncline-eu", instance="c9", state="leader"}', values: 1x30}
      - {series: 'up{job="other", instance="x"}', values: 0x30}
    promql_expr_test:
      - &firing
        expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="SynclineNoLeader", job="syncline"}', value: 1}
          - {labels: '{alertname="SynclineNotScraped", job="syncline", instance="c1"}', value: 1}

  - name: links with errors
    interval: 1m
    input_series:
      - {series: 'syncline_link_state{link="failed", state="failed"}', values: 1x30}
      - {series: 'syncline_link_error{link="failed"}', values: 1x30}
      - {series: 'syncline_link_state{link="retrying", state="failed"}', values: 0x30}
      - {series: 'syncline_link_error{link="retrying"}', values: 1x30}
      - {series: 'syncline_link_error{link="blip"}', values: 0x27 1x2}
    promql_expr_test:
      - <<: *firing
        exp_samples:
          - {labels: '{alertname="SynclineLinkFailed", link="failed"}', value: 1}
          - {labels: '{alertname="SynclineLinkInterrupted", link="retrying"}', value: 1}

  - name: lag beyond the plan, also across a change of leader
    interval: 1m
    input_series:
      - {series: 'syncline_link_state{link="slow", state="importing"}', values: 1x30}
      - {series: 'syncline_link_lag_seconds{link="slow", instance="c1"}', values: 0+30x25 stale}
      - {series: 'syncline_link_planned_lag_seconds{link="slow", instance="c1"}', values: 0x25 stale}
      - {series: 'syncline_link_lag_seconds{link="slow", instance="c2"}', values: _x26 780+30x4}
      - {series: 'syncline_link_planned_lag_seconds{link="slow", instance="c2"}', values: _x26 0x4}
      - {series: 'syncline_link_state{link="delayed", state="importing"}', values: 1x30}
      - {series: 'syncline_link_lag_seconds{link="delayed"}', values: 3700x30}
      - {series: 'syncline_link_planned_lag_seconds{link="delayed"}', values: 3600x30}
    promql_expr_test:
      - <<: *firing
        exp_samples:
          - {labels: '{alertname="SynclineLagHigh", link="slow"}', value: 1}
          - {labels: '{alertname="SynclineLagHigh", link="delayed"}', value: 1}

  - name: a pause, catching up after it, a delay, a stop and sync points on request do not alert
    interval: 1m
    input_series:
      - {series: 'syncline_link_state{link="paused", state="paused"}', values: 1x30}
      - {series: 'syncline_link_state{link="paused", state="importing"}', values: 0x30}
      - {series: 'syncline_link_lag_seconds{link="paused"}', values: 0+60x30}
      - {series: 'syncline_link_planned_lag_seconds{link="paused"}', values: 0x30}
      - {series: 'syncline_link_single_copy{link="paused"}', values: 1x30}
      - {series: 'syncline_queue_full{link="paused", queue="import"}', values: 1x30}
      - {series: 'syncline_link_state{link="resumed", state="importing"}', values: 0x9 1x20}
      - {series: 'syncline_link_lag_seconds{link="resumed"}', values: 7200+60x9 7700-120x20}
      - {series: 'syncline_link_planned_lag_seconds{link="resumed"}', values: 0x30}
      - {series: 'syncline_link_state{link="delayed", state="importing"}', values: 1x30}
      - {series: 'syncline_link_lag_seconds{link="delayed"}', values: 3601x30}
      - {series: 'syncline_link_planned_lag_seconds{link="delayed"}', values: 3600x30}
      - {series: 'syncline_link_single_copy{link="delayed"}', values: 1x30}
      - {series: 'syncline_link_state{link="stopped", state="stopped"}', values: 1x30}
      - {series: 'syncline_link_lag_seconds{link="stopped"}', values: 0+60x30}
      - {series: 'syncline_link_planned_lag_seconds{link="stopped"}', values: 0x30}
      - {series: 'syncline_link_error{link="stopped"}', values: 1x30}
      - {series: 'syncline_link_single_copy{link="stopped"}', values: 1x30}
      - {series: 'syncline_queue_full{link="stopped", queue="extraction"}', values: 1x30}
      - {series: 'syncline_link_state{link="requested", state="importing"}', values: 1x30}
      - {series: 'syncline_link_lag_seconds{link="requested"}', values: 0+60x30}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[30m])', eval_time: 30m, exp_samples: []}

  - name: a backlog that reaches back to the source
    interval: 1m
    input_series:
      - {series: 'syncline_queue_full{link="a", queue="import"}', values: 1x30}
      - {series: 'syncline_link_single_copy{link="a"}', values: 1x30}
      - {series: 'syncline_source_retained_bytes{link="a"}', values: 2001x30}
      - {series: 'syncline_source_retained_limit_bytes{link="a"}', values: 1000x30}
      - {series: 'syncline_source_retained_bytes{link="b"}', values: 1100x30}
      - {series: 'syncline_source_retained_limit_bytes{link="b"}', values: 1000x30}
    promql_expr_test:
      - <<: *firing
        exp_samples:
          - {labels: '{alertname="SynclineQueueFull", link="a", queue="import"}', value: 1}
          - {labels: '{alertname="SynclineSingleCopy", link="a"}', value: 1}
          - {labels: '{alertname="SynclineSourceLogRetained", link="a"}', value: 1}

  - name: disks
    interval: 1m
    input_series:
      - {series: 'syncline_disk_available_bytes{instance="low"}', values: 900000000x30}
      - {series: 'syncline_disk_available_bytes{instance="filling"}', values: 30000000000-200000000x30}
      - {series: 'syncline_disk_size_bytes{instance="filling"}', values: 100000000000x30}
      - {series: 'syncline_disk_available_bytes{instance="steady"}', values: 30000000000x30}
      - {series: 'syncline_disk_size_bytes{instance="steady"}', values: 100000000000x30}
    promql_expr_test:
      - <<: *firing
        exp_samples:
          - {labels: '{alertname="SynclineDiskFilling", instance="low"}', value: 1}
          - {labels: '{alertname="SynclineDiskFilling", instance="filling"}', value: 1}

  - name: an overdue certificate, and a transaction that stays prepared
    interval: 1m
    input_series:
      - {series: 'syncline_certificate_renewal_timestamp_seconds{instance="overdue"}', values: 60x30}
      - {series: 'syncline_certificate_renewal_timestamp_seconds{instance="renewed"}', values: 60x1 400000x28}
      - {series: 'syncline_group_in_doubt_transactions{group="stuck"}', values: 1x30}
      - {series: 'syncline_group_in_doubt_transactions{group="slow"}', values: 0x25 1x4}
    promql_expr_test:
      - <<: *firing
        exp_samples:
          - {labels: '{alertname="SynclineCertificateNotRenewed", instance="overdue"}', value: 1}
          - {labels: '{alertname="SynclineTransactionInDoubt", group="stuck"}', value: 1}
