apiVersion: v2
name: quotad
description: Hard limits, budgets, network policy and a circuit breaker for AI agent sandboxes
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
