# The SEMEL_* variables. What is in <> stands for a server that wants a certificate and a token.

- name: mutual TLS and a token
  client:
    env: &secure
      SEMEL_ADDRESS: <address>
      SEMEL_TLS_CA: <ca>
      SEMEL_TLS_CERT: <cert>
      SEMEL_TLS_KEY: <key>
      SEMEL_TOKEN: <token>
  steps:
    - run: {}

- name: settings as people save them
  client: {env: {<<: *secure, SEMEL_TLS_CA: <ca as Notepad saves it>, SEMEL_NAMESPACE: "default\r\n", SEMEL_TLS: ''}}
  steps:
    - run: {}

- name: a wrong token is refused
  client: {env: {<<: *secure, SEMEL_TOKEN: wrong}}
  steps:
    - send: {do: once}
    - expect: {event: raised, error: AuthError}

- name: a server that another authority signed is not trusted
  client: {env: {<<: *secure, SEMEL_TLS_CA: <another ca>}, timeout_ms: 1000}
  steps:
    - send: {do: once}
    - expect: {event: raised, error: UnavailableError}

- name: SEMEL_TLS never falls back to plain text
  client: {env: {SEMEL_TLS: ' True '}, timeout_ms: 1000}
  steps:
    - send: {do: once}
    - expect: {event: raised, error: UnavailableError}
    - never_sent: claim

- name: an unknown namespace is refused
  client: {env: {SEMEL_NAMESPACE: nowhere}}
  steps:
    - send: {do: once}
    - expect: {event: raised, error: UnknownNamespaceError}

- name: $what is refused as a setting
  each:
    - {what: a URL, env: {SEMEL_ADDRESS: 'http://'}}
    - {what: a switch that is neither on nor off, env: {SEMEL_TLS: maybe}}
    - {what: a missing file, env: {SEMEL_TLS_CA: no-such-file.pem}}
    - {what: a certificate without its key, env: {SEMEL_TLS_CERT: <cert>}}
  client: {env: $env}
  steps:
    - send: {do: once}
    - expect: {event: raised, error: InvalidArgumentError}
