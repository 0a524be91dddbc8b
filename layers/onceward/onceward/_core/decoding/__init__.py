"""From a body to keyed, validated messages: envelopes, records, routing and keys. No I/O."""
