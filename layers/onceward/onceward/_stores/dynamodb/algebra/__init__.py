"""Values, conditions and plans as plain data, and how two of them combine. No I/O."""
