"""Inverse optimal control (§19): the cost under which demonstrations are optimal."""
