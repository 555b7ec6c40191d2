# Workers that follow a model folder, and a nightly `learn`. Name ../secure here to sign in.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
components: [../../components/learning]
