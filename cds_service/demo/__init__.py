"""Simulated patients, a simulated EHR and the sandbox that demonstrates the service."""
