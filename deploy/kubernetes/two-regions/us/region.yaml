apiVersion: apps/v1
kind: Deployment
metadata:
  name: semel
  namespace: semel
spec:
  template:
    spec:
      initContainers:
        - name: migrate
          env: [{name: SEMEL_REGION, value: us}]
      containers:
        - name: semel
          env: [{name: SEMEL_REGION, value: us}]
