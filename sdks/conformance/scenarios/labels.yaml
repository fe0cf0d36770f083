# What operators and reconcilers learn of a key.

- name: labels are stored, and never compared
  steps:
    - run: {labels: {order: 'o''1 "é"', a.B-c_9: ''}}
    - record_now: {labels: {order: 'o''1 "é"', a.B-c_9: ''}}
    - send: {do: once, labels: {order: another}}
    - expect: {event: returned, value: '"first"'}

- name: labels at their limits are accepted
  steps:
    - run:
        labels: &most
          nnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnn: "😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀"
          <<: {b: '2', c: '3', d: '4', e: '5', f: '6', g: '7', h: '8'}
    - record_now: {labels: *most}

- name: $what is refused as labels, before anything is sent
  each:
    - {what: a ninth, labels: {<<: *most, i: '9'}}
    - {what: an empty name, labels: {'': x}}
    - {what: a long name, labels: {nnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnn: x}}
    - {what: a space in a name, labels: {order id: x}}
    - {what: a line break after a name, labels: {"order\n": x}}
    - {what: one of Semel's own names, labels: {semel.path: x}}
    - {what: a long value, labels: {order: xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx}}
    - {what: a NUL in a value, labels: {order: "a\0"}}
    - {what: a C1 control character in a value, labels: {order: "a\x85"}}
  steps:
    - send: {do: once, labels: $labels}
    - expect: {event: raised, error: InvalidArgumentError}
    - never_sent: claim

- name: a result that reconcile finds says so
  steps:
    - other: {claim: {}}
    - other: {fail: {kind: FAILURE_KIND_UNKNOWN}}
    - send: {do: once, on_unknown: reconcile}
    - expect: {event: reconcile}
    - send: {do: return, value: '1'}
    - expect: {event: returned}
    - sent: {complete: {source: SOURCE_RECONCILED}}

- name: a result of work after reconcile says so
  steps:
    - other: {claim: {}}
    - other: {fail: {kind: FAILURE_KIND_UNKNOWN}}
    - send: {do: once, on_unknown: reconcile}
    - expect: {event: reconcile}
    - send: {do: nothing_happened}
    - expect: {event: work}
    - send: {do: raise, kind: final, message: declined, data: '{}'}
    - expect: {event: raised}
    - sent: {fail: {source: SOURCE_WORK}}

- name: a result from a receipt says so
  steps:
    - add_receipt: {body: '1'}
    - send: {do: once, receipt: true}
    - expect: {event: returned}
    - sent: {complete: {source: SOURCE_RECEIPT}}
