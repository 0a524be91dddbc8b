"""The same jobs on Onceward (`ours`, `overlapping`), by the `usual` recipe, and `threaded`."""
