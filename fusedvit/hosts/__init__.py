"""Adapters that put the tower inside other programs. Each imports its host only when it is used."""
