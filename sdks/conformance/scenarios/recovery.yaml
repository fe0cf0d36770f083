# Leases, checkpoints and finding out.

- name: the lease is renewed while the work runs
  steps:
    - send: {do: once, lease_ms: 600}
    - expect: {event: work}
    - sent: {renew: {lease: 0.600s}, count: 4}
    - send: {do: return, value: '1'}
    - expect: {event: returned}

- name: the lease is renewed until the ending lands
  steps:
    - fault: {method: complete, effect: error, times: .inf}
    - send: {do: once, lease_ms: 600}
    - expect: {event: work}
    - send: {do: return, value: '1'}
    - sent: {complete: {}}
    - sent: {renew: {}, count: 4}
    - heal:
    - expect: {event: returned}

- name: work learns that its key was taken over
  steps:
    - fault: {method: renew, effect: error, times: .inf}
    - send: {do: once, lease_ms: 300}
    - expect: {event: work}
    - other: {claim: {on_unknown: ON_UNKNOWN_RECONCILE, wait: 60s, lease: 3600s}}
    - heal:
    - send: {do: await_lease_lost}
    - expect: {event: lease_lost}
    - send: {do: checkpoint, value: '1'}
    - expect: {event: not_saved, error: LeaseLostError}
    - send: {do: return, value: '"late"'}
    - expect: {event: raised, error: LeaseLostError, unrecorded: true, value: '"late"'}

- name: later attempts get the last checkpoint
  steps:
    - other: {claim: {}}
    - other: {renew: {checkpoint: {sequence: 7, data: '{"charged": 9007199254740993}'}}}
    - other: {fail: {kind: FAILURE_KIND_UNKNOWN}}
    - send: {do: once, on_unknown: reconcile}
    - expect: {event: reconcile, checkpoint: '{"charged": 9007199254740993}'}
    - send: {do: nothing_happened}
    - expect: {event: work}
    - send: {do: checkpoint, value: '["shipped"]'}
    - expect: {event: saved}
    - record_now: {checkpoint: {sequence: '8', data: '["shipped"]'}}
    - send: {do: raise, kind: other}
    - expect: {event: raised, error: WorkError}
    - send: {do: once, on_unknown: reconcile}
    - expect: {event: reconcile, attempt: 3, checkpoint: '["shipped"]'}
    - send: {do: return, value: '1'}
    - expect: {event: returned}

- name: a checkpoint that is too large is refused, and the work goes on
  steps:
    - send: {do: once}
    - expect: {event: work}
    - send: {do: checkpoint, value_of_size: 65537}
    - expect: {event: not_saved, error: InvalidArgumentError}
    - send: {do: return, value: '1'}
    - expect: {event: returned}

- name: reconcile is not asked when nothing is in doubt
  steps:
    - run: {on_unknown: reconcile}
    - sent: {claim: {on_unknown: ON_UNKNOWN_RECONCILE}}

- name: what reconcile finds is stored, and the work does not run
  steps:
    - other: {claim: {on_unknown: ON_UNKNOWN_HOLD}}
    - other: {fail: {kind: FAILURE_KIND_UNKNOWN}}
    - send: {do: once, on_unknown: reconcile}
    - expect: {event: reconcile, previous_unknown: true}
    - send: {do: return, value: '"found"'}
    - expect: {event: returned, value: '"found"'}
    - record_now: {result: {body: '"found"'}}

- name: a $kind error in reconcile leaves the doubt
  each: [{kind: final}, {kind: retryable}]
  steps:
    - other: {claim: {on_unknown: ON_UNKNOWN_HOLD}}
    - other: {fail: {kind: FAILURE_KIND_UNKNOWN}}
    - send: {do: once, on_unknown: reconcile}
    - expect: {event: reconcile}
    - send: {do: raise, kind: $kind, message: no funds, data: '{}'}
    - expect: {event: raised, error: WorkError}
    - record_now: {state: STATE_UNKNOWN, held: true}
