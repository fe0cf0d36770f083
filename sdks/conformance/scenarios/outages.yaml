# What a client knows reaches Semel after an outage. The long leases show that no lapse does its job.

- name: a grant that is never heard of is withdrawn, when its reply is $what
  each:
    - {what: lost, effect: lose_reply}
    - {what: late, effect: hold_reply}
  client: {timeout_ms: 1000}
  steps:
    - run_many: 1
    - fault: {method: claim, effect: $effect, times: .inf}
    - fault: {method: fail, effect: error, times: .inf}
    - send: {do: once, lease_ms: 3600000}
    - expect: {event: raised, error: UnavailableError}
    - record: {state: STATE_STARTED}
    - sent: {fail: {kind: FAILURE_KIND_RETRYABLE, token: false}, count: 2}
    - heal:
    - record: {state: STATE_FAILED, previous_unknown: false}
    - other: {claim: {on_unknown: ON_UNKNOWN_HOLD}}

- name: a Claim that arrives after its withdrawal leaves the key free
  client: {timeout_ms: 1000}
  steps:
    - fault: {method: claim, effect: hold_request, times: .inf}
    - send: {do: once, lease_ms: 3600000}
    - expect: {event: raised, error: UnavailableError}
    - record: {state: STATE_FAILED, attempt: false}
    - heal:
    - other: {claim: {on_unknown: ON_UNKNOWN_HOLD}}

- name: a withdrawal keeps the doubt that an earlier attempt left
  client: {timeout_ms: 1000}
  steps:
    - other: {claim: {}}
    - other: {fail: {kind: FAILURE_KIND_UNKNOWN}}
    - fault: {method: claim, effect: lose_reply, times: .inf}
    - send: {do: once, on_unknown: retry, lease_ms: 3600000}
    - expect: {event: raised, error: UnavailableError}
    - record: {state: STATE_FAILED, attempt: '2', previous_unknown: true}

- name: a Claim that was only ever shed is not withdrawn
  client: {timeout_ms: 5000}
  steps:
    - fault: {method: claim, effect: error, code: RESOURCE_EXHAUSTED, reason: OVERLOADED, times: 3}
    - fault: {method: claim, effect: error, code: INVALID_ARGUMENT}
    - send: {do: once}
    - expect: {event: raised, error: InvalidArgumentError}
    - send: {do: close, call: closer}
    - expect: {event: closed, call: closer}
    - never_sent: fail

- name: a result outlasts record_timeout, and its lease is kept
  client: {record_timeout_ms: 300}
  steps:
    - fault: {method: complete, effect: error, times: .inf}
    - send: {do: once, lease_ms: 600}
    - expect: {event: work}
    - send: {do: return, value: '"paid"'}
    - expect: {event: raised, error: UnavailableError, unrecorded: true}
    - sent: {renew: {}, count: 8}
    - heal:
    - record: {state: STATE_COMPLETED, result: {body: '"paid"'}}

- name: a $kind failure outlasts both timeouts
  each: [{kind: retryable}, {kind: final}]
  client: {timeout_ms: 1000, record_timeout_ms: 300}
  steps:
    - fault: {method: fail, effect: error, times: .inf}
    - send: {do: once, lease_ms: 3600000}
    - expect: {event: work}
    - send: {do: raise, kind: $kind, message: no funds, data: '{}'}
    - expect: {event: raised, error: WorkError}
    - heal:
    - record: {state: STATE_FAILED, previous_unknown: false}

- name: closing waits for a withdrawal
  client: {timeout_ms: 500}
  steps:
    - run_many: 1
    - fault: {method: claim, effect: lose_reply, times: .inf}
    - fault: {method: fail, effect: error, times: .inf}
    - send: {do: once, lease_ms: 3600000}
    - expect: {event: raised, error: UnavailableError}
    - send: {do: close, call: closer}
    - sent: {fail: {}, count: 8}
    - heal:
    - expect: {event: closed, call: closer}
    - record_now: {state: STATE_FAILED, previous_unknown: false}
