"""Importers for the weight files of the original implementations."""
