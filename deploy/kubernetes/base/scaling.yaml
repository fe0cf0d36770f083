apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: semel
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: semel
  minReplicas: 3
  # Each pod holds connections to Postgres: keep this within its max_connections.
  maxReplicas: 8
  metrics:
    - type: Resource
      resource:
        name: cpu
        target:
          type: AverageValue
          averageValue: 600m
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: semel
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: semel
