# One virtual address. A gRPC connection stays on one pod, so use it for tools and meshes.
apiVersion: v1
kind: Service
metadata:
  name: semel
  labels:
    app.kubernetes.io/name: semel
spec:
  selector:
    app.kubernetes.io/name: semel
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
---
# Resolves to every ready pod, so that a round-robin client spreads its calls over them.
apiVersion: v1
kind: Service
metadata:
  name: semel-headless
  labels:
    app.kubernetes.io/name: semel
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: semel
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: ops, port: 9464, targetPort: ops}
