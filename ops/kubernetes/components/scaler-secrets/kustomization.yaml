# The scaler signs in with the same Secret as the workers.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [authentication.yaml]
patches:
  - target: {kind: ScaledObject}
    patch: |
      - op: add
        path: /spec/triggers/0/authenticationRef
        value: {name: ticket-worker-kafka}
      - {op: add, path: /spec/triggers/0/metadata/sasl, value: scram_sha512}
      - {op: add, path: /spec/triggers/0/metadata/tls, value: enable}
