"""Where the user's code runs, for how long, and how it asks the store for something."""
