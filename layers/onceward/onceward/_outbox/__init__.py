"""Published messages: how they are stored, sent and parked. Nothing here knows a store.

`publishing` turns a handler's `tx.publish` into the stored form that `outgoing` describes. A
store's relay reads that back and gives it to `relaying`. All that differs between a queue, a topic
and a bus is in `services`.

The relay imports everything here but `publishing`, so those modules must not import Pydantic or
Powertools' idempotency, which are slow to load.
"""
