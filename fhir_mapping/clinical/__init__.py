"""One answer to each clinical question, for features, episodes, trial criteria and training.

A query reads a `ChartView`, and never fetches or reads the clock.
"""
