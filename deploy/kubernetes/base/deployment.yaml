apiVersion: apps/v1
kind: Deployment
metadata:
  name: semel
  labels:
    app.kubernetes.io/name: semel
spec:
  # The autoscaler sets the number of replicas.
  selector:
    matchLabels:
      app.kubernetes.io/name: semel
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  minReadySeconds: 10
  template:
    metadata:
      labels:
        app.kubernetes.io/name: semel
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
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: semel
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: semel
      containers:
        - name: semel
          image: semel
          args:
            - serve
            - --config=/etc/semel/config/semel.toml
            - --tls-cert=/etc/semel/tls/tls.crt
            - --tls-key=/etc/semel/tls/tls.key
          envFrom:
            - secretRef:
                name: semel-stores
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: ops, containerPort: 9464}
          # Kubernetes's gRPC probes cannot speak TLS, so these use the ops port. Neither path
          # fails when Redis or Postgres is lost: a restart would not help, and replays go on.
          startupProbe:
            httpGet: {path: /healthz, port: ops}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: ops}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: ops}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # Keeps serving while the pod's removal reaches DNS and kube-proxy.
            preStop:
              exec:
                command: [sleep, "10"]
          # A server uses about one core, so add pods rather than cores. The CPU limit is above
          # that so that it never throttles.
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {cpu: "2", memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: config, mountPath: /etc/semel/config, readOnly: true}
            - {name: tls, mountPath: /etc/semel/tls, readOnly: true}
      volumes:
        - name: config
          configMap:
            name: semel
        - name: tls
          secret:
            secretName: semel-tls
            defaultMode: 0440
