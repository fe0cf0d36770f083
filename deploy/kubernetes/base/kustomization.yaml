# Needs two Secrets, `semel-stores` and `semel-tls`. See docs/how-to/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: semel
resources:
  - deployment.yaml
  - services.yaml
  - scaling.yaml
  - network-policy.yaml
# The generated name changes with the file, so a new config rolls the pods.
configMapGenerator:
  - name: semel
    files:
      - semel.toml
components:
  - ../image
