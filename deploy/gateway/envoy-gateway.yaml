# Envoy in front of the gateways: envoy -c envoy-gateway.yaml
# List Envoy's address in the gateways' --trusted-proxies.
static_resources:
  listeners:
    - address:
        socket_address: {address: 0.0.0.0, port_value: 10000}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: gateway
                use_remote_address: true
                upgrade_configs:
                  - upgrade_type: websocket
                route_config:
                  # The gateway believes these, so Envoy drops whatever a client sent. With
                  # --caller-header, a filter such as jwt_authn or ext_authz sets the account.
                  internal_only_headers: [x-user-id, x-forwarded-host, x-real-ip, forwarded]
                  virtual_hosts:
                    - name: shop
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          route:
                            cluster: gateways
                            # The gateway limits the service's time. Envoy's default is 15 s.
                            timeout: 0s
                            # Where every request that changes something has a key (--required),
                            # add `reset`, and Envoy will also resend one whose gateway died.
                            retry_policy:
                              retry_on: connect-failure
                              num_retries: 2
                http_filters:
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
    - name: gateways
      type: STRICT_DNS
      connect_timeout: 2s
      # A draining gateway closes its port. Envoy cannot resend a large body to the other one.
      health_checks:
        - tcp_health_check: {}
          interval: 2s
          no_traffic_interval: 2s
          timeout: 2s
          unhealthy_threshold: 1
          healthy_threshold: 1
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          # The gateway keeps an idle connection for longer, so none closes as it is reused.
          common_http_protocol_options: {idle_timeout: 60s}
          explicit_http_config:
            http_protocol_options: {}
      load_assignment:
        cluster_name: gateways
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: gateway-1, port_value: 8080}
              - endpoint:
                  address:
                    socket_address: {address: gateway-2, port_value: 8080}
