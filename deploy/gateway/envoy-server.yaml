# Envoy in front of the gRPC servers: envoy -c envoy-server.yaml
static_resources:
  listeners:
    - address:
        socket_address: {address: 0.0.0.0, port_value: 10000}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: semel
                # A stream may be silent for its whole life: a minute, and then its longest wait.
                stream_idle_timeout: 600s
                route_config:
                  virtual_hosts:
                    - name: semel
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          route:
                            cluster: servers
                            # Envoy's default, 15 s, would cut off a Claim that waits.
                            timeout: 0s
                            # Clients resend all else themselves.
                            retry_policy:
                              retry_on: connect-failure,refused-stream
                              num_retries: 2
                http_filters:
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
    - name: servers
      type: STRICT_DNS
      connect_timeout: 1s
      # Each client has a stream open, and Envoy's default allows 1,024 in all.
      circuit_breakers:
        thresholds:
          - {max_requests: 20000}
      # A draining server fails this check.
      health_checks:
        - grpc_health_check: {}
          interval: 2s
          no_traffic_interval: 2s
          timeout: 2s
          unhealthy_threshold: 2
          healthy_threshold: 1
      # For servers with TLS, add a transport_socket.
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config:
            http2_protocol_options:
              # The server drops a peer that pings more often than every 4 s.
              connection_keepalive: {interval: 10s, timeout: 5s}
      load_assignment:
        cluster_name: servers
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: semel-1, port_value: 50051}
              - endpoint:
                  address:
                    socket_address: {address: semel-2, port_value: 50051}
