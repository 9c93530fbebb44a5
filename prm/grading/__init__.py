"""Final-answer extraction and equivalence."""
