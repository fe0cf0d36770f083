# Needs the server, and the Secret `semel-console-tls`. See docs/how-to/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: semel
resources:
  - deployment.yaml
  - service.yaml
  - network-policy.yaml
components:
  - ../image
