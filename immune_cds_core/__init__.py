"""Value types, expressions and utilities that every other package may import."""
