# How the other region reaches this one. Point semel.<region>.internal at its address.
apiVersion: v1
kind: Service
metadata:
  name: semel-peers
  labels:
    app.kubernetes.io/name: semel
  # Each cloud has its own way to ask for a private address.
  annotations:
    networking.gke.io/load-balancer-type: Internal
    networking.gke.io/internal-load-balancer-allow-global-access: "true"
    service.beta.kubernetes.io/aws-load-balancer-internal: "true"
    service.beta.kubernetes.io/azure-load-balancer-internal: "true"
spec:
  type: LoadBalancer
  loadBalancerSourceRanges: [10.0.0.0/8]
  # Keeps the caller's address, which the network policy checks.
  externalTrafficPolicy: Local
  selector:
    app.kubernetes.io/name: semel
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
