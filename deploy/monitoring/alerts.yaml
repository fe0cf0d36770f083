# Prometheus alert rules for Semel. docs/how-to/runbook.md says what to do about each.
# Every replica counts the open records of the whole store, so those gauges take max, not sum.
groups:
  - name: semel
    rules:
      - alert: SemelStoreDown
        expr: min by (store) (semel_store_up) == 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: Store {{ $labels.store }} does not answer, so no key in it is granted.

      - alert: SemelStoreLostWrites
        expr: max by (store) (semel_store_lost_writes) == 1
        labels: {severity: page}
        annotations:
          summary: Store {{ $labels.store }} has lost acknowledged writes. Run semel recover.

      - alert: SemelStoreClockStepped
        expr: max by (store) (abs(semel_store_clock_step_seconds)) > 0
        labels: {severity: ticket}
        annotations:
          summary: The clock of store {{ $labels.store }} has stepped by over a minute.

      # A primary that has lost its synchronous standby still answers reads, and so looks up.
      - alert: SemelStoreNotCommitting
        expr: sum(rate(semel_refusals_total{reason="STORE_UNAVAILABLE"}[2m])) > 0
        for: 3m
        labels: {severity: page}
        annotations:
          summary: Calls keep failing because a store does not confirm them.

      - alert: SemelWorkRanTwice
        expr: sum by (namespace) (increase(idempotency_late_complete_total[15m])) > 0
        labels: {severity: page}
        annotations:
          summary: An owner in {{ $labels.namespace }} finished its work after it lost the key.

      - alert: SemelOverloaded
        expr: sum(rate(semel_refusals_total{reason="OVERLOADED"}[2m])) > 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: Servers are shedding calls.

      # A reconciler takes a key after 5 minutes, so this leaves it time.
      - alert: SemelRecordsHeld
        expr: max by (namespace) (idempotency_open_record_age_seconds{state="held"}) > 600
        labels: {severity: ticket}
        annotations:
          summary: A key in {{ $labels.namespace }} has been held for over 10 minutes.

      # Held records count as in doubt too. The last line leaves them to the alert above.
      - alert: SemelRecordsInDoubt
        expr: >
          max by (namespace) (idempotency_open_record_age_seconds{state="in_doubt"}) > 3600
          > max by (namespace) (idempotency_open_record_age_seconds{state="held"})
        labels: {severity: ticket}
        annotations:
          summary: A key in {{ $labels.namespace }} has been in doubt for over an hour.

      # A server that restarts loses the gauge, so this looks back a day.
      - alert: SemelReconcilerStopped
        expr: >
          time() - max by (namespace)
          (max_over_time(semel_reconciler_last_call_timestamp_seconds[1d])) > 900
        labels: {severity: ticket}
        annotations:
          summary: No reconciler of {{ $labels.namespace }} has called for 15 minutes.

      - alert: SemelResultsDropped
        expr: >
          sum(increase(semel_kept_endings_dropped_total[15m])) > 0
          or sum(increase(semel_gateway_dropped_results_total[15m])) > 0
        labels: {severity: page}
        annotations:
          summary: A server or a gateway had no room for a result that waited to be stored.

      # A busy gateway always has some results on their way, so it is their age that matters.
      - alert: SemelResultsWaiting
        expr: >
          sum(semel_gateway_unrecorded_results and semel_gateway_unrecorded_age_seconds > 120) > 0
          or sum(min_over_time(semel_kept_endings[2m])) > 0
        labels: {severity: page}
        annotations:
          summary: Results have waited in memory for 2 minutes, and a restart would lose them.

      - alert: SemelSettingsRefused
        expr: max(semel_settings_refused) == 1
        for: 1m
        labels: {severity: page}
        annotations:
          summary: The settings file was refused, so a token that it revokes may still work.

      - alert: SemelRecordsStuck
        expr: max by (namespace) (idempotency_open_record_age_seconds{state="in_progress"}) > 900
        labels: {severity: ticket}
        annotations:
          summary: An attempt in {{ $labels.namespace }} has been running for over 15 minutes.

      - alert: SemelReplaySurge
        expr: >
          sum by (namespace) (rate(idempotency_cache_hit_total[5m])) > 1
          > 3 * sum by (namespace) (rate(idempotency_cache_hit_total[1h] offset 15m))
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: Replays in {{ $labels.namespace }} are at over three times their earlier rate.

      - alert: SemelMismatchRate
        expr: >
          sum by (namespace) (rate(idempotency_mismatch_total[5m]))
          / sum by (namespace) (rate(idempotency_decisions_total{
              decision=~"MISS|RETRY|TAKEOVER|HIT|CONFLICT|MISMATCH|EXPIRED|HELD"}[5m]))
          > 0.01
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: Over 1% of Claims in {{ $labels.namespace }} reuse a key with another payload.

      - alert: SemelRetriesNearRetentionEnd
        expr: >
          sum by (namespace) (increase(idempotency_retry_retention_left_ratio_bucket{le="0.1"}[1h]))
          > 0
        labels: {severity: ticket}
        annotations:
          summary: Retries in {{ $labels.namespace }} come in the last tenth of retention, or later.

      - alert: SemelRedisDown
        expr: min(semel_redis_up) == 0
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: Redis does not answer, so the store takes every retry.

      - alert: SemelReaperBehind
        expr: max by (store) (semel_reaper_lag_seconds) > 600
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: Store {{ $labels.store }} keeps expired rows for over 10 minutes.

      - alert: SemelLogLinesDropped
        expr: sum(increase(semel_log_lines_dropped_total[15m])) > 0
        labels: {severity: ticket}
        annotations:
          summary: Log lines are lost because standard error does not take them.

      - alert: SemelGatewayFailing
        expr: >
          sum by (route) (rate(semel_gateway_requests_total{status=~"5xx|UNAVAILABLE"}[5m]))
          / sum by (route) (rate(semel_gateway_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: page}
        annotations:
          summary: Over 5% of requests to route {{ $labels.route }} fail at the gateway or behind it.

      - alert: SemelGatewayBudgetFull
        expr: max(semel_gateway_buffered_bytes / semel_gateway_max_buffered_bytes) > 0.8
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: A gateway's bodies fill over 80% of its memory budget.

      - alert: SemelCertificateExpiring
        expr: min by (job, file) (semel_certificate_expiry_timestamp_seconds) - time() < 14 * 86400
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: The certificate loaded from {{ $labels.file }} expires within 14 days.

      - alert: SemelCertificatesRefused
        expr: max by (job) (semel_certificates_refused) == 1
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: New TLS files were refused, so the earlier ones are in use and a restart would fail.

      - alert: SemelStoredBytesGrowing
        expr: >
          avg by (namespace) (idempotency_stored_bytes) > 2^30
          > 2 * avg by (namespace) (idempotency_stored_bytes offset 1d)
        for: 1h
        labels: {severity: ticket}
        annotations:
          summary: Records in {{ $labels.namespace }} take over 1 GiB, and have doubled in a day.

      - alert: SemelCallerSurge
        expr: >
          sum by (namespace, caller) (rate(idempotency_calls_total[5m])) > 50
          > 5 * sum by (namespace, caller) (rate(idempotency_calls_total[1h] offset 15m))
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: Calls from {{ $labels.caller }} to {{ $labels.namespace }} have risen fivefold.
