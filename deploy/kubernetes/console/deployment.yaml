apiVersion: apps/v1
kind: Deployment
metadata:
  name: semel-console
  labels:
    app.kubernetes.io/name: semel-console
spec:
  # A console keeps its sessions in memory, so a second one would ask people to sign in again.
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: semel-console
  template:
    metadata:
      labels:
        app.kubernetes.io/name: semel-console
        semel-client: "true"
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: console
          image: semel
          args:
            - console
            - --listen=0.0.0.0:8443
            - --hosts=semel.example.com
            - --listen-cert=/etc/semel/tls/tls.crt
            - --listen-key=/etc/semel/tls/tls.key
          env:
            - {name: SEMEL_ADDRESS, value: "semel-headless.semel.svc:50051"}
            - {name: SEMEL_TLS_CA, value: /etc/semel/authority/ca.crt}
          ports:
            - {name: https, containerPort: 8443}
            - {name: ops, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: ops}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: ops}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {cpu: "1", memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: authority, mountPath: /etc/semel/authority, readOnly: true}
            - {name: tls, mountPath: /etc/semel/tls, readOnly: true}
      volumes:
        - name: authority
          secret:
            secretName: semel-tls
            items:
              - {key: ca.crt, path: ca.crt}
        - name: tls
          secret:
            secretName: semel-console-tls
            defaultMode: 0440
