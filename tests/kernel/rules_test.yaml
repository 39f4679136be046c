# For promtool. Each rule is shown quiet, then firing.
rule_files: [../../deploy/helm/monitoring/rules.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="quotad"}', values: 1x10 0x10}
      - {series: quotad_policy_valid, values: 1x10 0x10}
      - {series: quotad_edge_up, values: 1x10 0x10}
      - {series: 'quotad_drill_due_timestamp_seconds{instance="on"}', values: 120x21}
      - {series: 'quotad_drill_due_timestamp_seconds{instance="off"}', values: 0x21}
      - {series: 'quotad_outbox_oldest_seconds{kind="alert", to="oncall"}', values: 0x10 0+60x10}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 10m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="QuotadGone"}', value: 1}
          - {labels: '{alertname="QuotadDrillStale"}', value: 1}
          - {labels: '{alertname="QuotadPolicyRejected"}', value: 1}
          - {labels: '{alertname="QuotadOutboxStuck"}', value: 1}
          - {labels: '{alertname="QuotadEdgeDown"}', value: 1}
  - interval: 5m
    input_series:
      - {series: 'quotad_profile_observing_since_timestamp_seconds{profile="trial"}', values: 0x2100}
    alert_rule_test:
      - {alertname: QuotadProfileStillObserving, eval_time: 6d23h, exp_alerts: []}
      - alertname: QuotadProfileStillObserving
        eval_time: 7d1h
        exp_alerts:
          - exp_labels: {severity: warning, profile: trial}
            exp_annotations: {summary: "Profile trial has only observed for a week, and stops nothing."}
    promql_expr_test:
      - expr: count(ALERTS{alertname="QuotadGone", alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: "{}", value: 1}]
