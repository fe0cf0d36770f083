apiVersion: v1
kind: Service
metadata:
  name: semel-console
  labels:
    app.kubernetes.io/name: semel-console
spec:
  selector:
    app.kubernetes.io/name: semel-console
  ports:
    - {name: https, port: 8443, targetPort: https}
