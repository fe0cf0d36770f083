apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: semel
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: semel
  policyTypes: [Ingress, Egress]
  ingress:
    # Callers: pods labelled semel-client=true, in any namespace.
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels:
              semel-client: "true"
      ports:
        - port: grpc
    # The ops port has no authentication.
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - port: ops
  egress:
    # By port only, since the stores are often outside the cluster.
    - ports:
        - {port: 53, protocol: UDP}
        - port: 53
        - port: 5432 # Postgres
        - port: 6432 # PgBouncer
        - port: 6379 # Redis
        - port: 6380 # Redis with TLS
        - port: 26379 # Sentinel
        - port: 4317 # OpenTelemetry collector
