# A service and the gateway in one pod, for Kubernetes 1.29 or later. It needs the server of
# ../kubernetes, and the Secret `shop-semel` with a caller's `token` and the server's `ca.crt`.
#
#   kubectl apply -k deploy/gateway
apiVersion: v1
kind: ConfigMap
metadata:
  name: shop-gateway
data:
  gateway.toml: |
    upstream = "http://127.0.0.1:3000"
    address = "semel-headless.semel.svc:50051"
    namespace = "payments"
    operation = "shop"
    on_unknown = "hold"

    caller_jwt = "https://login.example.com/.well-known/jwks.json"
    jwt_issuer = "https://login.example.com/"
    jwt_audience = "shop"
    # The ingress controller's addresses, whose X-Forwarded-* headers are passed on.
    trusted_proxies = ["10.0.0.0/16"]

    [routes.charges]
    methods = ["POST"]
    path = "/charges"
    required = true
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: shop
  template:
    metadata:
      labels:
        app.kubernetes.io/name: shop
        semel-client: "true"
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9465"
    spec:
      enableServiceLinks: false
      # The pause before stopping, upstream_deadline, record_timeout and the service's own stop.
      # A pod stays this long only while an answer is still due.
      terminationGracePeriodSeconds: 1020
      # Kubernetes starts a container of this kind first, and stops it last. So the service is
      # here, where it outlasts the gateway's drain. The other way round, a rollout would cut off
      # payments in flight and leave their keys held.
      initContainers:
        - name: shop
          image: registry.example.com/shop:1.0.0
          restartPolicy: Always
          startupProbe:
            tcpSocket: {port: 3000}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            tcpSocket: {port: 3000}
      containers:
        - name: gateway
          image: semel
          args: [gateway, --config=/etc/semel/config/gateway.toml]
          env:
            - {name: SEMEL_LISTEN, value: "0.0.0.0:8080"}
            - {name: SEMEL_OPS_LISTEN, value: "0.0.0.0:9465"}
            - {name: SEMEL_TLS_CA, value: /etc/semel/secret/ca.crt}
            - name: SEMEL_TOKEN
              valueFrom:
                secretKeyRef: {name: shop-semel, key: token}
          ports:
            - {name: http, containerPort: 8080}
            - {name: ops, containerPort: 9465}
          startupProbe:
            httpGet: {path: /readyz, port: ops}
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
            # Keeps serving while the pod's removal reaches the ingress and kube-proxy.
            preStop:
              exec:
                command: [sleep, "10"]
          resources:
            requests: {cpu: 250m, memory: 192Mi}
            # Enough for the whole budget, and for every connection to stall in a large download.
            limits: {cpu: "2", memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - {name: config, mountPath: /etc/semel/config, readOnly: true}
            - {name: secret, mountPath: /etc/semel/secret, readOnly: true}
      volumes:
        - name: config
          configMap:
            name: shop-gateway
        - name: secret
          secret:
            secretName: shop-semel
            items:
              - {key: ca.crt, path: ca.crt}
---
apiVersion: v1
kind: Service
metadata:
  name: shop
spec:
  selector:
    app.kubernetes.io/name: shop
  ports:
    - {name: http, port: 80, targetPort: http}
---
# Port 3000 is not listed, so no request can go round the gateway.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shop
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: shop
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: http
    # The ops port has no authentication.
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - port: ops
