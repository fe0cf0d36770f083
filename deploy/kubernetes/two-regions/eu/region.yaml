apiVersion: apps/v1
kind: Deployment
metadata:
  name: semel
  namespace: semel
spec:
  template:
    spec:
      containers:
        - name: semel
          env: [{name: SEMEL_REGION, value: eu}]
