apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: semel-console
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: semel-console
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: https
    # The ops port has no authentication.
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - port: ops
