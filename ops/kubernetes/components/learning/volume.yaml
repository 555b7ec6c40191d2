apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ticket-worker-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 5Gi}
