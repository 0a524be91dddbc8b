"""From a batch's messages to tasks: fetching payloads, and decoding and parsing in time."""
