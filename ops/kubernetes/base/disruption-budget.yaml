apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ticket-worker
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: ticket-worker}
