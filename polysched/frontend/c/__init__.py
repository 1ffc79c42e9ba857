"""Statements given in C."""
