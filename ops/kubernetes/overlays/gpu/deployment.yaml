apiVersion: apps/v1
kind: Deployment
metadata:
  name: ticket-worker
spec:
  strategy:
    # A surge would wait for ever where no GPU is spare.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: worker
          # By name, so that a missing GPU is an error and not a slow worker.
          args: [run, --device, cuda]
          resources:
            requests: {cpu: "4", memory: 6Gi}
            limits: {cpu: "4", memory: 6Gi, nvidia.com/gpu: 1}
