apiVersion: apps/v1
kind: Deployment
metadata:
  name: semel-reconciler
  labels:
    app.kubernetes.io/name: semel-reconciler
spec:
  # More may run at once, and would sometimes ask about the same key.
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: semel-reconciler
  template:
    metadata:
      labels:
        app.kubernetes.io/name: semel-reconciler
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
        - name: reconciler
          image: semel
          args:
            - reconcile
            - --namespace=payments
            - --operation=charge
            - --url=http://payments.default.svc:3000/reconcile
            - --ops-listen=0.0.0.0:9464
          env:
            - {name: SEMEL_ADDRESS, value: "semel-headless.semel.svc:50051"}
            - {name: SEMEL_TLS_CA, value: /etc/semel/authority/ca.crt}
          envFrom:
            - secretRef:
                name: semel-reconciler
          ports:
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
      volumes:
        - name: authority
          secret:
            secretName: semel-tls
            items:
              - {key: ca.crt, path: ca.crt}
