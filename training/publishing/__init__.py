"""Model cards, and the writing of model directories."""
