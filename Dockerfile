# `make image` builds this, and tags it with the version.
FROM python:3.13-slim AS build
WORKDIR /src
COPY pyproject.toml README.md constraints.txt ./
COPY client client
COPY server server
RUN python -m venv /opt/semel \
    && /opt/semel/bin/pip install --no-cache-dir --constraint constraints.txt ".[gateway,console,otel]"

FROM python:3.13-slim
COPY --from=build /opt/semel /opt/semel
# Beyond loopback the server starts only with a store, and with TLS and callers or --insecure.
ENV PATH="/opt/semel/bin:$PATH" \
    SEMEL_LISTEN=0.0.0.0:50051 \
    SEMEL_OPS_LISTEN=0.0.0.0:9464
# A number, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
EXPOSE 50051 9464
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1:9464'); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["semel"]
CMD ["serve"]
