"""Who rates steps. Every labeller takes solutions and gives them `ratings`."""
