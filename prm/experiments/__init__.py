"""Whole experiments: short functions over cached stages."""
