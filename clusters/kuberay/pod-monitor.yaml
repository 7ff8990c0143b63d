# For the Prometheus operator. Ray's metrics port asks for the cluster's token.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: orchestrator
  namespace: default
  labels:
    release: prometheus  # what your Prometheus selects
spec:
  selector:
    matchLabels: {ray.io/is-ray-node: "yes"}
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      authorization:
        credentials: {name: ray-token, key: auth_token}
