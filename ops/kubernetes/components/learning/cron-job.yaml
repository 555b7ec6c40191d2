apiVersion: batch/v1
kind: CronJob
metadata:
  name: ticket-worker-learn
spec:
  schedule: "17 3 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      activeDeadlineSeconds: 7200
      template:
        metadata:
          labels: {app.kubernetes.io/name: ticket-worker-learn}
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            fsGroup: 10001
            seccompProfile: {type: RuntimeDefault}
          volumes: [] # these three come from the Deployment
          containers:
            - name: learn
              image: ticket-worker:cpu
              # The model that it replaces stays in /models/current.previous.
              args: [learn, --out, /models/current, --device, cpu, --json]
              envFrom:
                - configMapRef: {name: ticket-worker}
              env: []
              volumeMounts: []
              resources:
                requests: {cpu: "2", memory: 2Gi}
                limits: {cpu: "2", memory: 2Gi}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
