"""What stands between a handler and its effects: the gate, savepoints, and how a run ends."""
