# Work in a PostgreSQL transaction that the client owns, and commits together with a receipt.

- name: rows commit together with their receipt
  steps:
    - send: {do: once, receipt: true}
    - expect: {event: work}
    - sent: {claim: {has_receipt: true, on_unknown: ON_UNKNOWN_RECONCILE}}
    - send: &insert {do: sql, statement: INSERT INTO payments VALUES (100)}
    - expect: {event: executed}
    - rows: 0
    - send: {do: return, value: '"paid"'}
    - expect: {event: returned, value: '"paid"'}
    - rows: 1
    - receipt: {body: '"paid"', failed: false}
    - record: {state: STATE_COMPLETED, result: {body: '"paid"'}}

- name: a receipt answers for a key that Semel has forgotten
  steps:
    - add_receipt: {body: '"earlier"'}
    - send: {do: once, receipt: true, payload: '{"amount": 101}'}
    - expect: {event: raised, error: MismatchError}
    - send: {do: once, receipt: true}
    - expect: {event: returned, value: '"earlier"'}
    - record: {state: STATE_COMPLETED, result: {body: '"earlier"'}}

- name: a receipt settles an attempt in doubt
  steps:
    - other: {claim: {on_unknown: ON_UNKNOWN_RECONCILE, has_receipt: true}}
    - add_receipt: {body: '"earlier"'}
    - other: {fail: {kind: FAILURE_KIND_UNKNOWN}}
    - send: {do: once, receipt: true}
    - expect: {event: returned, value: '"earlier"'}

- name: a receipt $what forbids a run
  each:
    - {what: with no result yet, version: 2}
    - {what: from a newer client, version: 9}
  steps:
    - add_receipt: {body: '"not a result"', version: $version}
    - send: {do: once, receipt: true}
    - expect: {event: raised}
    - send: {do: once, receipt: true}
    - expect: {event: raised}
    - never_sent: complete

- name: a rival's receipt undoes the work, and is its answer
  steps:
    - send: {do: once, receipt: true}
    - expect: {event: work}
    - send: *insert
    - expect: {event: executed}
    - add_receipt: {body: '"the rival"'}
    - send: {do: return, value: '"paid"'}
    - expect: {event: returned, value: '"the rival"'}
    - rows: 0

- name: work with a receipt that fails as $kind is undone, and runs again
  each: [{kind: retryable}, {kind: other}]
  steps:
    - send: {do: once, receipt: true}
    - expect: {event: work}
    - send: *insert
    - expect: {event: executed}
    - send: {do: raise, kind: $kind}
    - expect: {event: raised, error: WorkError}
    - rows: 0
    - receipt: false
    - record_now: {held: false}
    - run: {receipt: true}

- name: a final error undoes the work, and is the receipt
  steps:
    - send: {do: once, receipt: true}
    - expect: {event: work}
    - send: *insert
    - expect: {event: executed}
    - send: {do: raise, kind: final, message: no funds, data: '{}'}
    - expect: {event: raised, error: WorkError}
    - rows: 0
    - receipt: {failed: true, body: '{"type": "CardDeclined", "message": "no funds", "data": {}}'}
    - send: {do: once, receipt: true}
    - expect: {event: raised, error: StoredError, type: CardDeclined}

- name: once its receipt is committed, a result does not wait for Semel
  steps:
    - fault: {method: complete, effect: error, times: .inf}
    - run: {receipt: true}
    - heal:
    - record: {state: STATE_COMPLETED}
