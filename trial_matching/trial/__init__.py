"""Parsing of trial files."""
