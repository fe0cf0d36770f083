apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: semel
resources:
  - ../common
  - peer-policy.yaml
patches:
  - path: region.yaml
