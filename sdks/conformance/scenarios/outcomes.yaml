# Each answer to a Claim, and each way in which work can end.

- name: a retry replays
  steps:
    - send: {do: once}
    - expect: {event: work, attempt: 1, previous_unknown: false, checkpoint: null}
    - send: {do: return, value: '{"chargeId": "ch_1"}'}
    - expect: {event: returned, value: '{"chargeId": "ch_1"}'}
    - record_now: {state: STATE_COMPLETED}
    - send: {do: once, payload: '{ "amount": 1e2 }'}
    - expect: {event: returned, value: '{"chargeId": "ch_1"}'}
    - attempt_ids: 2

- name: $what is stored as plain JSON, and replays
  each:
    - {what: a string, json: '"paid"'}
    - {what: an array, json: '[1, "two", [3.5], {"body": []}]'}
    - {what: an empty object, json: '{}'}
    - {what: 'null', json: 'null'}
    - {what: 'false', json: 'false'}
    - {what: a large integer, json: '{"id": 9007199254740993, "debt": -18446744073709551617}'}
    - {what: a fraction, json: '[0.1, -12.5, 1e-7, 1.7976931348623157e308]'}
    - {what: any text, json: '{"Zoë": "🔑 <&> \u0000 \u2028 \"9007199254740993\\", "__proto__": 1}'}
  steps:
    - run: {value: $json}
    - record_now: {result: {body: $json}}
    - send: {do: once}
    - expect: {event: returned, value: $json}

- name: another payload is refused
  steps:
    - run: {}
    - send: {do: once, payload: '{"amount": 101}'}
    - expect: {event: raised, error: MismatchError}

- name: integers beyond 2^53 stay apart
  steps:
    - run: {payload: '{"id": 9007199254740992}'}
    - send: {do: once, payload: '{"id": 9007199254740993}'}
    - expect: {event: raised, error: MismatchError}

- name: another scope or operation is another record
  steps:
    - run: {scope: acct_1, value: '1'}
    - run: {scope: acct_2, value: '2'}
    - run: {operation: 'charge:acct_1', value: '3'}

- name: a key in progress is refused without a wait
  steps:
    - other: {claim: {lease: 3600s}}
    - send: {do: once, wait_ms: 0}
    - expect: {event: raised, error: InProgressError}

- name: a key in progress is refused when the wait ends
  steps:
    - other: {claim: {lease: 3600s}}
    - send: {do: once, wait_ms: 300}
    - expect: {event: raised, error: InProgressError}

- name: a wait gets the result, and delays no other call
  steps:
    - other: {claim: {lease: 3600s}}
    - send: {do: once, call: waiter, wait_ms: 60000}
    - sent: {claim: {}}
    - run_many: 3
    - other: {complete: {result: {body: '"theirs"'}}}
    - expect: {event: returned, call: waiter, value: '"theirs"'}

- name: by default a duplicate outlasts a dead owner's lease
  steps:
    - other: {claim: {lease: 1s}}
    - send: {do: once, on_unknown: retry}
    - expect: {event: work, attempt: 2, previous_unknown: true}
    - send: {do: return, value: '1'}
    - expect: {event: returned}

- name: of many callers at once, one runs
  steps:
    - race: 20

- name: an expired key does not run
  client: {env: {SEMEL_NAMESPACE: fleeting}}
  steps:
    - run: {}
    - record: {state: STATE_EXPIRED}
    - send: {do: once}
    - expect: {event: raised, error: ExpiredError}

- name: an outcome that the client does not know is no grant
  steps:
    - fault: {method: claim, effect: strange_outcome}
    - send: {do: once}
    - expect: {event: raised, error: SemelError}

- name: a final error replays
  steps:
    - send: {do: once}
    - expect: {event: work}
    - send: {do: raise, kind: final, message: no funds, data: '{"id": 9007199254740993}'}
    - expect: {event: raised, error: WorkError}
    - record_now:
        result:
          failed: true
          headers: [{name: semel-format, value: error/1}]
          body: '{"type": "CardDeclined", "message": "no funds", "data": {"id": 9007199254740993}}'
    - send: {do: once}
    - expect: {event: raised, error: StoredError, type: CardDeclined, message: no funds, data: '{"id": 9007199254740993}'}

- name: a final error in no known format replays as its text
  steps:
    - other: {claim: {}}
    - other: {fail: {kind: FAILURE_KIND_FINAL, result: {code: 402, body: declined}}}
    - send: {do: once}
    - expect: {event: raised, error: StoredError, type: Error, message: declined, data: '{"code": 402}'}

- name: a retryable error frees the key
  steps:
    - send: {do: once}
    - expect: {event: work}
    - send: {do: raise, kind: retryable}
    - expect: {event: raised, error: WorkError}
    - send: {do: once, wait_ms: 0}
    - expect: {event: work, attempt: 2, previous_unknown: false}
    - send: {do: return, value: '1'}
    - expect: {event: returned}

- name: any other error holds the key
  steps:
    - send: {do: once}
    - expect: {event: work}
    - send: {do: raise, kind: other}
    - expect: {event: raised, error: WorkError}
    - send: {do: once}
    - expect: {event: raised, error: OutcomeUnknownError}

- name: under retry, the next attempt knows of the doubt
  steps:
    - send: {do: once, on_unknown: retry}
    - expect: {event: work}
    - send: {do: raise, kind: other}
    - expect: {event: raised, error: WorkError}
    - send: {do: once, on_unknown: retry}
    - expect: {event: work, attempt: 2, previous_unknown: true}
    - send: {do: return, value: '1'}
    - expect: {event: returned}

- name: a result of 1 MiB replays
  steps:
    - send: {do: once}
    - expect: {event: work}
    - send: {do: return, value_of_size: 1048576}
    - expect: {event: returned}
    - send: {do: once}
    - expect: {event: returned}

- name: a result that is too large finishes the key as omitted
  steps:
    - send: {do: once}
    - expect: {event: work}
    - send: {do: return, value_of_size: 1048577}
    - expect: {event: returned}
    - send: {do: once}
    - expect: {event: raised, error: ResultOmittedError}

- name: a value that JSON would lose finishes the key as omitted
  steps:
    - send: {do: once}
    - expect: {event: work}
    - send: {do: return_unstorable}
    - expect: {event: returned}
    - send: {do: once}
    - expect: {event: raised, error: ResultOmittedError}

- name: a result that is $what is not guessed at
  each:
    - {what: not JSON, result: {body: paid}}
    - {what: in an unknown format, result: {body: '[1]', headers: [{name: semel-format, value: future/9}]}}
  steps:
    - other: {claim: {}}
    - other: {complete: {result: $result}}
    - send: {do: once}
    - expect: {event: raised, error: ResultOmittedError}

- name: a key that is $what is refused
  each:
    - {what: empty, key: ''}
    - {what: not printable, key: "a\nb"}
  steps:
    - send: {do: once, key: $key}
    - expect: {event: raised, error: InvalidArgumentError}
