# What quotad cannot tell you itself. These expect a scrape job named quotad.
groups:
  - name: quotad
    rules:
      - alert: QuotadGone
        expr: up{job="quotad"} == 0 or absent(up{job="quotad"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: quotad does not answer. Time budgets are not enforced, and sandboxes lose their network with its lease.
      - alert: QuotadDrillStale
        expr: (time() - (quotad_drill_due_timestamp_seconds > 0)) > 15 * 60
        labels: {severity: warning}
        annotations:
          summary: A drill is overdue or keeps failing. Run `quotad drill` on the node.
      - alert: QuotadPolicyRejected
        expr: quotad_policy_valid == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The policy file is rejected, and the last good one is in force. `quotad status` gives the line.
      - alert: QuotadOutboxStuck
        expr: quotad_outbox_oldest_seconds > 5 * 60
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.kind }}s for {{ $labels.to }} are not getting through. `quotad status` gives the cause."
      - alert: QuotadProfileStillObserving
        expr: time() - min by (profile) (quotad_profile_observing_since_timestamp_seconds) > 7 * 24 * 3600
        labels: {severity: warning}
        annotations:
          summary: "Profile {{ $labels.profile }} has only observed for a week, and stops nothing."
      - alert: QuotadLedgerDown
        expr: quotad_ledger_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The shared database cannot be used, so sandboxes and paid calls are being refused.
      - alert: QuotadEdgeDown
        expr: quotad_edge_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The edge is not running, so no sandbox can use a name.
