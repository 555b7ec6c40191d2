# SCRAM over TLS, from the files of a Secret named ticket-worker-kafka: username, password, ca.crt.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment|Job, name: ticket-worker.*}
    path: pod.yaml
