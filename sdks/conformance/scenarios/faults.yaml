# Lost replies, injected statuses and frozen replicas.

- name: a grant whose reply is $what is given again
  each: &losses
    - {what: lost, effect: lose_reply}
    - {what: never sent, effect: swallow_reply}
  steps:
    - fault: {method: claim, effect: $effect}
    - send: {do: once, wait_ms: 0}
    - expect: {event: work, attempt: 1}
    - resent: claim
    - send: {do: return, value: '1'}
    - expect: {event: returned}

- name: a Complete whose reply is $what is sent again
  each: *losses
  steps:
    - fault: {method: complete, effect: $effect}
    - run: {}
    - resent: complete
    - never_sent: fail

- name: a Fail whose reply is lost is sent again
  steps:
    - fault: {method: fail, effect: lose_reply}
    - send: {do: once}
    - expect: {event: work}
    - send: {do: raise, kind: final, message: no funds, data: '{}'}
    - expect: {event: raised, error: WorkError}
    - resent: fail

- name: each call is sent again after the $effect $code
  each:
    - {effect: status, code: UNAVAILABLE}
    - {effect: status, code: DEADLINE_EXCEEDED}
    - {effect: status, code: RESOURCE_EXHAUSTED}
    - {effect: status, code: CANCELLED}
    - {effect: status, code: INTERNAL}
    - {effect: status, code: UNKNOWN}
    - {effect: error, code: UNAVAILABLE}
    - {effect: error, code: RESOURCE_EXHAUSTED}
    - {effect: error, code: INTERNAL}
    - {effect: end_stream, code: OK}
  steps:
    - fault: {method: claim, effect: $effect, code: $code}
    - fault: {method: renew, effect: $effect, code: $code}
    - fault: {method: complete, effect: $effect, code: $code}
    - send: {do: once, lease_ms: 300}
    - expect: {event: work, attempt: 1}
    - resent: claim
    - sent: {renew: {}, count: 2}
    - send: {do: return, value: '"paid"'}
    - expect: {event: returned, value: '"paid"'}
    - resent: complete
    - record_now: {state: STATE_COMPLETED}

- name: the $effect $code is final
  each:
    - {effect: status, code: UNAUTHENTICATED, error: AuthError}
    - {effect: error, code: PERMISSION_DENIED, error: AuthError}
    - {effect: error, code: INVALID_ARGUMENT, error: InvalidArgumentError}
    - {effect: error, code: DATA_LOSS, error: SemelError}
  steps:
    - fault: {method: claim, effect: $effect, code: $code}
    - send: {do: once}
    - expect: {event: raised, error: $error}
    - record_now: {state: STATE_ABSENT}

- name: with Semel $what, the call times out and the work does not run
  each:
    - {what: down, effect: status}
    - {what: silent, effect: hold_request}
  client: {timeout_ms: 500}
  steps:
    - fault: {method: claim, effect: $effect, times: .inf}
    - send: {do: once}
    - expect: {event: raised, error: UnavailableError, unrecorded: false}

- name: a result that cannot be recorded reaches the caller, and is no failure
  client: {record_timeout_ms: 500}
  steps:
    - fault: {method: complete, effect: status, times: .inf}
    - send: {do: once}
    - expect: {event: work}
    - send: {do: return, value: '"paid"'}
    - expect: {event: raised, error: UnavailableError, unrecorded: true, value: '"paid"'}
    - never_sent: fail

- name: the work's error reaches the caller when its Fail does not land
  client: {record_timeout_ms: 500}
  steps:
    - fault: {method: fail, effect: status, times: .inf}
    - send: {do: once}
    - expect: {event: work}
    - send: {do: raise, kind: final, message: no funds, data: '{}'}
    - expect: {event: raised, error: WorkError}

- name: calls spread over the replicas
  replicas: 2
  steps:
    - run_many: 20
    - every_replica_was_used:

- name: a replica that stops answering is passed over
  replicas: 2
  steps:
    - run: {}
    - freeze: replies
    - run_many: 20
    - frozen_got_at_most: 5

- name: an attempt ends on another replica when its own freezes
  replicas: 2
  steps:
    - send: {do: once}
    - expect: {event: work}
    - freeze: connections
    - send: {do: return, value: '1'}
    - expect: {event: returned}
    - run_many: 5
