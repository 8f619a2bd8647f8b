"""Finds plugins without importing them, loads one, and guards every call into it."""
