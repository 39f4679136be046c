"""What quotad knows of Kubernetes: pods, the API server and the CNI plugin."""
