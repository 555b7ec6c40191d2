apiVersion: apps/v1
kind: Deployment
metadata:
  name: ticket-worker
spec:
  template:
    spec:
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: ticket-worker-models}
      containers:
        - name: worker
          volumeMounts:
            - {name: models, mountPath: /models}
          env:
            - {name: TICKET_WORKER_MODEL, value: /models/current}
            - {name: TICKET_WORKER_WATCH_MODEL, value: "true"}
