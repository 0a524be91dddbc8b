"""One run of a handler: what it reads and stages, up to its plan. It knows of no other run."""
