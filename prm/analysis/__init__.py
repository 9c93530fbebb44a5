"""Statistics, selection rules and plots, without JAX."""

PAPER_INCORRECT_FRACTION = 0.8  # Of an active-learning budget; it goes to incorrect answers.
TEACHER_THRESHOLD = 0.2  # The paper's, set for a teacher that leans toward positive.
