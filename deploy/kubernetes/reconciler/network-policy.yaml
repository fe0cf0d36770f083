apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: semel-reconciler
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: semel-reconciler
  policyTypes: [Ingress]
  ingress:
    # The ops port has no authentication.
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - port: ops
