# Put the first model in the volume, as /models/current, before the workers start.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [volume.yaml, cron-job.yaml]
patches:
  - path: deployment.yaml
# The job gets the workers' volumes and variables, and so their model and their way into Kafka.
replacements:
  - source: {kind: Deployment, fieldPath: spec.template.spec.volumes}
    targets:
      - select: {kind: CronJob}
        fieldPaths: [spec.jobTemplate.spec.template.spec.volumes]
  - source: {kind: Deployment, fieldPath: spec.template.spec.containers.0.volumeMounts}
    targets:
      - select: {kind: CronJob}
        fieldPaths: [spec.jobTemplate.spec.template.spec.containers.0.volumeMounts]
  - source: {kind: Deployment, fieldPath: spec.template.spec.containers.0.env}
    targets:
      - select: {kind: CronJob}
        fieldPaths: [spec.jobTemplate.spec.template.spec.containers.0.env]
