# A caller that leaves, at each step. The long leases show that no lapse does the client's job.

- name: a grant that comes after a cancellation is given back
  steps:
    - fault: {method: claim, effect: hold_reply, times: .inf}
    - send: {do: once, lease_ms: 3600000}
    - record: {state: STATE_STARTED}
    - send: {do: cancel}
    - expect: {event: raised, error: Cancelled}
    - heal:
    - record: {state: STATE_FAILED, held: false}
    - send: {do: once}
    - expect: {event: work, previous_unknown: false}
    - send: {do: return, value: '1'}
    - expect: {event: returned}

- name: a cancelled Claim whose reply is lost is still given back
  steps:
    - fault: {method: claim, effect: swallow_reply}
    - fault: {method: claim, effect: hold_reply, times: .inf}
    - send: {do: once, lease_ms: 3600000}
    - record: {state: STATE_STARTED}
    - send: {do: cancel}
    - expect: {event: raised, error: Cancelled}
    - heal:
    - record: {state: STATE_FAILED, held: false}

- name: a cancelled wait keeps no grant
  steps:
    - other: {claim: {lease: 3600s}}
    - send: {do: once, wait_ms: 60000, lease_ms: 3600000}
    - sent: {claim: {}}
    - send: {do: cancel}
    - expect: {event: raised, error: Cancelled}
    - other: {fail: {kind: FAILURE_KIND_RETRYABLE}}
    - run: {wait_ms: 30000}

- name: work that a cancellation stops is unknown
  steps:
    - send: {do: once, lease_ms: 3600000}
    - expect: {event: work}
    - send: {do: cancel}
    - send: {do: stop}
    - expect: {event: raised, error: Cancelled}
    - record: {state: STATE_UNKNOWN}

- name: work that outlasts a cancellation keeps its lease, and is recorded
  steps:
    - send: {do: once, lease_ms: 600}
    - expect: {event: work}
    - send: {do: cancel}
    - sent: {renew: {}, count: 3}
    - send: {do: return, value: '"paid"'}
    - expect: {event: [returned, raised], value: '"paid"'}
    - record: {state: STATE_COMPLETED, result: {body: '"paid"'}}

- name: a cancellation does not stop an ending, and closing waits for it
  steps:
    - fault: {method: complete, effect: error, times: .inf}
    - send: {do: once}
    - expect: {event: work}
    - send: {do: return, value: '"paid"'}
    - sent: {complete: {}}
    - send: {do: cancel}
    - expect: {event: raised}
    - send: {do: close}
    - heal:
    - expect: {event: closed}
    - record_now: {state: STATE_COMPLETED, result: {body: '"paid"'}}

- name: work that is running when its client is closed is recorded
  steps:
    - send: {do: once}
    - expect: {event: work}
    - send: {do: close, call: closer}
    - expect: {event: closed, call: closer}
    - send: {do: return, value: '"paid"'}
    - expect: {event: returned}
    - record_now: {state: STATE_COMPLETED}
