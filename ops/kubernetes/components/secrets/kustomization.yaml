# SCRAM over TLS, from the files of a Secret named ticket-worker-kafka: username, password, ca.crt.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [scaler-authentication.yaml]
patches:
  - target: {kind: Deployment|Job, name: ticket-worker.*}
    path: pod.yaml
  - target: {kind: ScaledObject}
    patch: |
      - op: add
        path: /spec/triggers/0/authenticationRef
        value: {name: ticket-worker-kafka}
      - {op: add, path: /spec/triggers/0/metadata/sasl, value: scram_sha512}
      - {op: add, path: /spec/triggers/0/metadata/tls, value: enable}
