# What both regions share. Apply ../us and ../eu, each to its own cluster.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: semel
resources:
  - ../../base
  - peer-service.yaml
configMapGenerator:
  - name: semel
    behavior: replace
    files:
      - semel.toml
