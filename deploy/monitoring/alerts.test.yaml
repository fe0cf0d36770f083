# Shows each alert quiet, then firing: promtool test rules deploy/monitoring/alerts.test.yaml
rule_files: [alerts.yaml]

tests:
  - interval: 1m
    input_series:
      - series: semel_store_up{store="main", instance="a"}
        values: 1x9 0x9
      - series: semel_store_up{store="main", instance="b"}
        values: 1x19
    alert_rule_test:
      - {alertname: SemelStoreDown, eval_time: 10m}
      - alertname: SemelStoreDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: page, store: main}
            exp_annotations:
              summary: Store main does not answer, so no key in it is granted.

  - interval: 1m
    input_series:
      - series: semel_store_lost_writes{store="main"}
        values: 0x9 1x9
      - series: semel_store_clock_step_seconds{store="main"}
        values: 0x9 -3600x9
    alert_rule_test:
      - {alertname: SemelStoreLostWrites, eval_time: 9m}
      - {alertname: SemelStoreClockStepped, eval_time: 9m}
      - alertname: SemelStoreLostWrites
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: page, store: main}
            exp_annotations:
              summary: Store main has lost acknowledged writes. Run semel recover.
      - alertname: SemelStoreClockStepped
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: ticket, store: main}
            exp_annotations:
              summary: The clock of store main has stepped by over a minute.

  - interval: 1m
    input_series:
      - series: semel_refusals_total{reason="STORE_UNAVAILABLE"}
        values: 0 0 50x17 50+10x10
    alert_rule_test:
      - {alertname: SemelStoreNotCommitting, eval_time: 5m}
      - alertname: SemelStoreNotCommitting
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: Calls keep failing because a store does not confirm them.

  - interval: 1m
    input_series:
      - series: idempotency_late_complete_total{namespace="payments"}
        values: 0x9 1x9
    alert_rule_test:
      - {alertname: SemelWorkRanTwice, eval_time: 9m}
      - alertname: SemelWorkRanTwice
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: page, namespace: payments}
            exp_annotations:
              summary: An owner in payments finished its work after it lost the key.

  - interval: 1m
    input_series:
      - series: semel_refusals_total{reason="OVERLOADED"}
        values: 0 0 50x17 50+10x10
    alert_rule_test:
      - {alertname: SemelOverloaded, eval_time: 7m}
      - alertname: SemelOverloaded
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: Servers are shedding calls.

  - interval: 1m
    input_series:
      - series: idempotency_open_record_age_seconds{namespace="payments", state="held"}
        values: 0+60x12
    alert_rule_test:
      - {alertname: SemelRecordsHeld, eval_time: 9m}
      - alertname: SemelRecordsHeld
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: ticket, namespace: payments}
            exp_annotations:
              summary: A key in payments has been held for over 10 minutes.

  - interval: 1m
    input_series:
      - series: idempotency_open_record_age_seconds{namespace="payments", state="in_doubt"}
        values: 0+60x70
      - series: idempotency_open_record_age_seconds{namespace="payments", state="held"}
        values: 0x70
      - series: idempotency_open_record_age_seconds{namespace="payouts", state="in_doubt"}
        values: 0+60x70
      - series: idempotency_open_record_age_seconds{namespace="payouts", state="held"}
        values: 0+60x70
    alert_rule_test:
      - {alertname: SemelRecordsInDoubt, eval_time: 59m}
      - alertname: SemelRecordsInDoubt
        eval_time: 61m
        exp_alerts:
          - exp_labels: {severity: ticket, namespace: payments}
            exp_annotations:
              summary: A key in payments has been in doubt for over an hour.

  - interval: 1m
    input_series:
      - series: semel_reconciler_last_call_timestamp_seconds{namespace="payments", instance="restarted"}
        values: 0+60x10 stale
      - series: semel_reconciler_last_call_timestamp_seconds{namespace="payouts", instance="a"}
        values: 0x40
      - series: semel_reconciler_last_call_timestamp_seconds{namespace="payouts", instance="b"}
        values: 0+60x40
    alert_rule_test:
      - {alertname: SemelReconcilerStopped, eval_time: 24m}
      - alertname: SemelReconcilerStopped
        eval_time: 26m
        exp_alerts:
          - exp_labels: {severity: ticket, namespace: payments}
            exp_annotations:
              summary: No reconciler of payments has called for 15 minutes.

  - interval: 1m
    input_series:
      - series: semel_kept_endings_dropped_total
        values: 0x9 3x9
    alert_rule_test:
      - {alertname: SemelResultsDropped, eval_time: 9m}
      - alertname: SemelResultsDropped
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: A server or a gateway had no room for a result that waited to be stored.

  - interval: 1m
    input_series:
      - series: semel_kept_endings_dropped_total
        values: 0x19
      - series: semel_gateway_dropped_results_total
        values: 0x9 3x9
    alert_rule_test:
      - {alertname: SemelResultsDropped, eval_time: 9m}
      - alertname: SemelResultsDropped
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: A server or a gateway had no room for a result that waited to be stored.

  - interval: 1m
    input_series:
      - series: semel_gateway_unrecorded_results
        values: 6x19
      - series: semel_gateway_unrecorded_age_seconds
        values: 0.01x9 0+60x9
    alert_rule_test:
      - {alertname: SemelResultsWaiting, eval_time: 11m}
      - alertname: SemelResultsWaiting
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: Results have waited in memory for 2 minutes, and a restart would lose them.

  - interval: 1m
    input_series:
      - series: semel_kept_endings
        values: 0x9 4x9
    alert_rule_test:
      - {alertname: SemelResultsWaiting, eval_time: 10m}
      - alertname: SemelResultsWaiting
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: Results have waited in memory for 2 minutes, and a restart would lose them.

  - interval: 1m
    input_series:
      - series: semel_settings_refused
        values: 0x9 1x9
    alert_rule_test:
      - {alertname: SemelSettingsRefused, eval_time: 10m}
      - alertname: SemelSettingsRefused
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: The settings file was refused, so a token that it revokes may still work.

  - interval: 1m
    input_series:
      - series: idempotency_open_record_age_seconds{namespace="payments", state="in_progress"}
        values: 0+60x20
      - series: idempotency_open_record_age_seconds{namespace="payments", state="in_doubt"}
        values: 5000+60x20
    alert_rule_test:
      - {alertname: SemelRecordsStuck, eval_time: 14m}
      - alertname: SemelRecordsStuck
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: ticket, namespace: payments}
            exp_annotations:
              summary: An attempt in payments has been running for over 15 minutes.

  - interval: 1m
    input_series:
      - series: idempotency_cache_hit_total{namespace="payments", tier="redis"}
        values: 0+300x89 27000+3000x20
    alert_rule_test:
      - {alertname: SemelReplaySurge, eval_time: 89m}
      - alertname: SemelReplaySurge
        eval_time: 100m
        exp_alerts:
          - exp_labels: {severity: ticket, namespace: payments}
            exp_annotations:
              summary: Replays in payments are at over three times their earlier rate.

  - interval: 1m
    input_series:
      - series: idempotency_decisions_total{namespace="payments", decision="MISS"}
        values: 0+1000x40
      - series: idempotency_decisions_total{namespace="payments", decision="MISMATCH"}
        values: 0+1x19 20+50x20
      - series: idempotency_mismatch_total{namespace="payments"}
        values: 0+1x19 20+50x20
    alert_rule_test:
      - {alertname: SemelMismatchRate, eval_time: 19m}
      - alertname: SemelMismatchRate
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: ticket, namespace: payments}
            exp_annotations:
              summary: Over 1% of Claims in payments reuse a key with another payload.

  - interval: 1m
    input_series:
      - series: idempotency_retry_retention_left_ratio_bucket{namespace="payments", le="0.1"}
        values: 0x9 2x9
      - series: idempotency_retry_retention_left_ratio_bucket{namespace="payments", le="+Inf"}
        values: 0+100x19
    alert_rule_test:
      - {alertname: SemelRetriesNearRetentionEnd, eval_time: 9m}
      - alertname: SemelRetriesNearRetentionEnd
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: ticket, namespace: payments}
            exp_annotations:
              summary: Retries in payments come in the last tenth of retention, or later.

  - interval: 1m
    input_series:
      - series: semel_redis_up
        values: 1x9 0x9
    alert_rule_test:
      - {alertname: SemelRedisDown, eval_time: 13m}
      - alertname: SemelRedisDown
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations:
              summary: Redis does not answer, so the store takes every retry.

  - interval: 1m
    input_series:
      - series: semel_reaper_lag_seconds{store="main"}
        values: 0+60x30
    alert_rule_test:
      - {alertname: SemelReaperBehind, eval_time: 20m}
      - alertname: SemelReaperBehind
        eval_time: 27m
        exp_alerts:
          - exp_labels: {severity: ticket, store: main}
            exp_annotations:
              summary: Store main keeps expired rows for over 10 minutes.

  - interval: 1m
    input_series:
      - series: semel_log_lines_dropped_total
        values: 0x9 500x9
    alert_rule_test:
      - {alertname: SemelLogLinesDropped, eval_time: 9m}
      - alertname: SemelLogLinesDropped
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations:
              summary: Log lines are lost because standard error does not take them.

  - interval: 1m
    input_series:
      - series: semel_gateway_requests_total{route="charges", decision="ran", status="2xx"}
        values: 0+100x30
      - series: semel_gateway_requests_total{route="charges", decision="refused", status="5xx"}
        values: 0+1x15 35+20x14
      - series: semel_gateway_buffered_bytes{instance="a"}
        values: 70x15 90x14
      - series: semel_gateway_max_buffered_bytes{instance="a"}
        values: 100x30
    alert_rule_test:
      - {alertname: SemelGatewayFailing, eval_time: 15m}
      - {alertname: SemelGatewayBudgetFull, eval_time: 15m}
      - alertname: SemelGatewayFailing
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: page, route: charges}
            exp_annotations:
              summary: Over 5% of requests to route charges fail at the gateway or behind it.
      - alertname: SemelGatewayBudgetFull
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations:
              summary: A gateway's bodies fill over 80% of its memory budget.

  # The certificate expires 14 days and 20 minutes after the start.
  - interval: 1m
    input_series:
      - series: semel_certificate_expiry_timestamp_seconds{job="semel", file="/tls.crt"}
        values: 1210800x40
      - series: semel_certificates_refused{job="semel"}
        values: 0 1 0x20 1x18
    alert_rule_test:
      - {alertname: SemelCertificateExpiring, eval_time: 19m}
      - {alertname: SemelCertificatesRefused, eval_time: 1m}
      - alertname: SemelCertificateExpiring
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: ticket, job: semel, file: /tls.crt}
            exp_annotations:
              summary: The certificate loaded from /tls.crt expires within 14 days.
      - alertname: SemelCertificatesRefused
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: ticket, job: semel}
            exp_annotations:
              summary: New TLS files were refused, so the earlier ones are in use and a restart would fail.

  - interval: 5m
    input_series:
      - series: idempotency_stored_bytes{namespace="payments"}
        values: 2000000000x310 5000000000x30
      - series: idempotency_stored_bytes{namespace="small"}
        values: 1000x310 900000x30
    alert_rule_test:
      - {alertname: SemelStoredBytesGrowing, eval_time: 1540m}
      - alertname: SemelStoredBytesGrowing
        eval_time: 28h
        exp_alerts:
          - exp_labels: {severity: ticket, namespace: payments}
            exp_annotations:
              summary: Records in payments take over 1 GiB, and have doubled in a day.

  - interval: 1m
    input_series:
      - series: idempotency_calls_total{namespace="payments", caller="checkout"}
        values: 0+3600x90 360000+36000x15
      - series: idempotency_calls_total{namespace="payments", caller="billing"}
        values: 0+36000x106
    alert_rule_test:
      - {alertname: SemelCallerSurge, eval_time: 90m}
      - alertname: SemelCallerSurge
        eval_time: 102m
        exp_alerts:
          - exp_labels: {severity: ticket, namespace: payments, caller: checkout}
            exp_annotations:
              summary: Calls from checkout to payments have risen fivefold.
