# CPU workers, scaled by KEDA. `base` is the same without KEDA. See docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [base]
components: [components/autoscale]
