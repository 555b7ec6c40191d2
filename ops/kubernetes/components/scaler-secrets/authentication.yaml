apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: ticket-worker-kafka
spec:
  secretTargetRef:
    - {parameter: username, name: ticket-worker-kafka, key: username}
    - {parameter: password, name: ticket-worker-kafka, key: password}
    - {parameter: ca, name: ticket-worker-kafka, key: ca.crt}
