apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: semel-peers
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: semel
  policyTypes: [Ingress, Egress]
  ingress:
    - from: [{ipBlock: {cidr: 10.2.0.0/16}}] # the network of eu
      ports: [{port: grpc}]
  egress:
    - to: [{ipBlock: {cidr: 10.2.0.0/16}}]
      ports: [{port: 50051}]
